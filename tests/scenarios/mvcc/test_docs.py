"""docs/mvcc.md stays in step with the code."""

import re

from ninelives.scenarios.mvcc.builtin import FLAWS


def test_examples_run_and_every_flaw_is_documented(root):
    page = (root / "docs/mvcc.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) == 2
    for example in examples:
        exec(example, {})
    assert all(f"`{flaw.name.removeprefix('mvcc-')}`" in page for flaw in FLAWS)
