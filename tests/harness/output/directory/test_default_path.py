"""The name of an output directory that `out` does not set."""

import pytest

from ninelives.harness.output.directory import open_output_directory


@pytest.mark.parametrize(("name", "prefix"), [("../a b", "a-b-"), ("café 注文", "café-注文-")])
def test_default_directory_keeps_letters_of_scenario_name(monkeypatch, tmp_path, name, prefix):
    monkeypatch.chdir(tmp_path)
    with open_output_directory(None, name) as directory:
        assert directory.parent == tmp_path / "ninelives-runs"
        assert directory.name.startswith(prefix)
