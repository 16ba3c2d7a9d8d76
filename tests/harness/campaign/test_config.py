"""A campaign file is read, or refused with the cause, before anything starts."""

import shutil

import pytest

import ninelives
from ninelives.api.campaign import campaign
from ninelives.api.campaign_plan import build_campaign_plan

LEASE = '[[run]]\nscenarios = ["lease"]\n'


@pytest.fixture(autouse=True)
def _change_to_tmp_path(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def plan_cells(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [planned.cell for planned in build_campaign_plan(path, is_local=True).cells.values()]


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        (LEASE + 'store = ["redis"]', "unknown key 'store' in [[run]] 1; did you mean stores?"),
        ("budgte = 5\n" + LEASE, "did you mean budget?"),
        (LEASE + "jobs = 2", "it belongs above the first table"),
        (LEASE + "switches = 2", "it belongs in [[explore]]"),
        (LEASE + "seeds = {frist = 1, last = 2}", "did you mean first?"),
        (LEASE.replace("run", "runs"), "did you mean run?"),
        ('[run]\nscenarios = ["lease"]', "double brackets"),
        ("run = [1]", "[[run]] 1: Expected `object`"),
        ("", "no [[run]] and no [[explore]]"),
        ("[[run]]", "missing required field `scenarios`"),
        ("[[run]\n", "line 1"),
        ("budget =\xa05", "not valid TOML at '\\xa0'"),
        ('version = "1"', "version: Expected `int`"),
        ("version = 2\n" + LEASE, "version 2"),
        (LEASE + "seeds = 3", "seeds in [[run]] 1: Expected `object | array`"),
        (LEASE + "stores = []", "stores in [[run]] 1"),
        (LEASE + "duration = nan", "duration in [[run]] 1"),
        (LEASE + "seeds = {first = 2, last = 1}", "seeds.last"),
        (LEASE + "seeds = {first = 0, last = 99999999999}", "100,000"),
        (LEASE + "workers = [0]", "--workers"),
        (LEASE + LEASE.replace("lease", "leese"), "[[run]] 2: "),
        (LEASE.replace("lease", "leese"), "'leese'"),
        (LEASE + 'faults = ["kil"]', "did you mean kill?"),
        (LEASE + 'stores = ["redis", "sqlite"]\nfaults = ["server"]', "server"),
        (LEASE + 'stores = ["$NINELIVES_UNSET"]', "NINELIVES_UNSET"),
        (LEASE + 'stores = ["mysql://me:hunter2@127.0.0.1"]', "mysql://me:***@"),
        (LEASE.replace("lease", "gone.py:x"), "gone.py"),
        (LEASE.replace("lease", "a\\u0000.py:x"), "scenarios[0] in [[run]] 1"),
        ('send = ["gone"]\n' + LEASE, "send names gone"),
        ('regressions = "c.toml"\n' + LEASE, "regressions"),
        ("jobs = 0\n" + LEASE, "--jobs"),
        ("budget = 2\n" + LEASE, "duration = 5"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * (2 << 20), "1 MB", id="large"),
    ],
)
def test_invalid_file_is_rejected_before_anything_starts(tmp_path, text, expected_text):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(ninelives.BadInput) as error:
        campaign("c.toml")
    assert expected_text in str(error.value)
    assert [path.name for path in tmp_path.iterdir()] == ["c.toml"]


def test_plan_is_product_of_axes_ordered_by_seed(tmp_path):
    axes = 'stores = ["sqlite", "redis"]\nfaults = ["none", "kill, skew"]\nworkers = [2, 3]\n'
    cells = plan_cells(tmp_path / "c.toml", LEASE + axes + "seeds = {first = 7, last = 9}")
    assert (
        len({(cell.store, cell.faults, cell.workers, cell.seed) for cell in cells})
        == len(cells)
        == 24
    )
    assert [cell.seed for cell in cells] == [7] * 8 + [8] * 8 + [9] * 8
    assert cells[1].name == "run-lease-sqlite-kill-skew-w2-s7"


def test_equal_cells_are_merged_and_others_get_unique_names(tmp_path):
    cells = plan_cells(tmp_path / "c.toml", LEASE + LEASE + LEASE + "duration = 1")
    assert len({cell.name for cell in cells}) == len(cells) == 2


def test_bom_and_crlf_are_accepted_and_utf16_is_rejected(tmp_path):
    text = "# Prüfung\n\n" + LEASE
    path = tmp_path / "Prüfung 1.toml"
    assert plan_cells(path, text.replace("\n", "\r\n").encode("utf-8-sig")) == plan_cells(
        path, text
    )
    with pytest.raises(ninelives.BadInput, match="UTF-8"):
        plan_cells(path, text.encode("utf-16"))


def test_paths_are_relative_to_campaign_file(root, tmp_path):
    (tmp_path / "ci").mkdir()
    shutil.copy(root / "examples/double_charge.py", tmp_path)
    text = '[[explore]]\nscenarios = ["../double_charge.py:fixed"]'
    assert plan_cells(tmp_path / "ci/c.toml", text)[0].scenario == "double_charge.py:fixed"


def test_documented_campaign_file_is_valid(root, tmp_path):
    (block,) = (root / "docs/campaigns.md").read_text().split("```toml\n")[1:]
    assert block.partition("```")[0] in (root / "examples/campaign.toml").read_text()
    assert len(build_campaign_plan(root / "examples/campaign.toml", is_local=True).cells) == 13
