"""`--help` takes the names of faults and stores from their registries."""

import pytest
from click.testing import CliRunner

from ninelives.cli import ninelives
from ninelives.harness.execution.faults import FAULTS
from ninelives.harness.services.registry import DRIVERS


@pytest.mark.parametrize("command", ["run", "explore"])
def test_help_lists_added_fault_and_service(monkeypatch, command):
    monkeypatch.setitem(FAULTS, "addedfault", FAULTS["kill"])
    monkeypatch.setitem(DRIVERS, "addedstore", DRIVERS["sqlite"])
    output = CliRunner().invoke(ninelives, [command, "--help"]).output
    assert "addedfault" in output
    assert "addedstore" in output
    assert ("skew" in output) == (command == "run")
