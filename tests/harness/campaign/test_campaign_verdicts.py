"""A campaign's verdict, summaries and checkpoints, mostly on literal cells."""

from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from ninelives.api.campaign import campaign
from ninelives.harness.campaign.aggregation import aggregate_cells
from ninelives.harness.campaign.directory import CHECKPOINTS_DIRECTORY_NAME, open_campaign_directory
from ninelives.harness.campaign.junit import write_junit
from ninelives.harness.campaign.result import Cell
from ninelives.harness.model.result import Reason, ReasonCode, build_result


def create_cell(name, mode="run", reasons=(), **fields):
    result = build_result([], reasons)
    return Cell(name=name, mode=mode, scenario="s", store="redis", result=result, **fields)


def aggregate(directory, cells, comparison_groups=()):
    stop_reason = Reason(ReasonCode.INTERRUPTED, "interrupted")
    result = aggregate_cells("c", directory, cells, comparison_groups, stop_reason)
    return replace(result, stats=result.stats | {"seconds": 0})


@pytest.mark.parametrize(
    ("options", "verdict"),
    [({}, "pass"), ({"switches": 0}, "inconclusive"), ({"python": "other"}, "inconclusive")],
)
def test_diverged_replay_is_outdated_only_with_matching_exploration(tmp_path, options, verdict):
    replay = create_cell(
        "r", "replay", [Reason(ReasonCode.DIVERGED, "diverged")], options={"schedule": "r.json"}
    )
    assert (
        aggregate(tmp_path, [replay, create_cell("e", "explore", options=options)]).verdict
        == verdict
    )


def test_junit_has_error_if_transcripts_cannot_be_read(tmp_path):
    write_junit(aggregate(tmp_path, [create_cell("a"), create_cell("b")], [["a", "b"]]), tmp_path)
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == "1"


def test_checkpoints_remain_if_a_cell_could_not_run(tmp_path):
    with open_campaign_directory(tmp_path) as directory:
        directory.remove_other_checkpoints([])
        directory.save_result(aggregate(tmp_path, [create_cell("a", reasons=["no server"])]))
    assert (tmp_path / CHECKPOINTS_DIRECTORY_NAME).is_dir()


def test_schedule_write_error_does_not_hide_violation(root, tmp_path, monkeypatch):
    (tmp_path / "unsaved.py").write_text((root / "examples/double_charge.py").read_text())
    config = 'jobs = 1\nregressions = "c.toml/no"\n[[explore]]\nscenarios = ["unsaved.py:broken"]'
    (tmp_path / "c.toml").write_text(config)
    monkeypatch.chdir(tmp_path)
    result = campaign("c.toml")
    assert result.verdict == "fail" and "c.toml/no" in result.notes[-1]
