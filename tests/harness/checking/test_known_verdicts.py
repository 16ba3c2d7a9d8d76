"""Compares the checkers with the recorded verdicts of Elle, Knossos and Porcupine."""

import json

from ninelives.harness.checking.models import check_model

# Elle also draws an rw edge from a read that contradicts the order, to an append that it did see.
UNREPORTED_ANOMALIES = {
    ("list-append/planted-incompatible-order-50.json", "G-single-item-realtime")
}


def test_verdicts_match_elle_knossos_and_porcupine(shared):
    directory = shared / "histories"
    verdicts = json.loads((directory / "verdicts.json").read_text())
    assert len(verdicts) == 104
    for name, models in verdicts.items():
        for model, expected in models.items():
            result = check_model(directory / name, model)
            assert result.verdict == ("pass" if expected["valid"] else "fail"), (name, model)
            missing_kinds = set(expected.get("anomalies") or ()) - {
                violation.kind for violation in result.violations
            }
            assert {(name, kind) for kind in missing_kinds} <= UNREPORTED_ANOMALIES, model
