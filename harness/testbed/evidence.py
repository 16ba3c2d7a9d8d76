"""Writes the evidence file: the implementation, and each scenario's result and digest.

The file has the official runner's format byte for byte, and contains no timestamp or path.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ninelives.harness.testbed import PROTOCOL_VERSION
from ninelives.harness.testbed.errors import RunnerError
from ninelives.harness.testbed.json_codec import compute_digest
from ninelives.harness.testbed.runner import ScenarioResult


def build_evidence(
    implementation: dict[str, Any], results: Sequence[ScenarioResult]
) -> dict[str, Any]:
    return {
        "kind": "mdbase.testbed.evidence",
        "protocol_version": PROTOCOL_VERSION,
        "implementation": implementation,
        "result": "pass" if all(result.passed for result in results) else "fail",
        "scenarios": [
            {
                "id": result.scenario.id,
                "profile": result.scenario.profile,
                "result": "pass" if result.passed else "fail",
                "transcript_digest": compute_digest(result.transcript),
            }
            for result in results
        ],
    }


def write_evidence(
    path: Path, implementation: dict[str, Any], results: Sequence[ScenarioResult]
) -> None:
    text = json.dumps(build_evidence(implementation, results), indent=2, ensure_ascii=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise RunnerError(f"cannot write the evidence to {path}: {error.strerror}") from None
