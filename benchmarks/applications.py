"""The time to a verdict for each bug and each fix of the example applications.

`applications.py [APPLICATION ...]`. Each has the default bounds. A fix is also timed with
`--switches 0`, which is the crash sweep alone.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from measure import print_figure

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/known_bugs"))
from environments import ensure_environment
from example_apps import BUGS, run_ninelives

MAX_SECONDS = {"fail": 15, "pass": 60}


def print_time_to_verdict(python: Path, application: str, bug: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        arguments = ["explore", "scenario.py:scenario", "--out", directory, *flags]
        started_at = time.perf_counter()
        result = run_ninelives(python, application, bug, *arguments)
        seconds = time.perf_counter() - started_at
    name = " ".join([f"{application}:", bug or "fixed", *flags])
    expected_verdict = "fail" if bug else "pass"
    detail = f"{result['verdict']}, {result['stats']['schedules']} schedules"
    if result["verdict"] == expected_verdict:
        print_figure(name, seconds, "s", at_most=MAX_SECONDS[expected_verdict], detail=detail)
    else:
        detail = f"MISSED: expected {expected_verdict}, got {detail} {result['reason_codes']}"
        print_figure(name, seconds, "s", detail=detail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("applications", nargs="*", choices=list(BUGS))
    applications = parser.parse_args().applications or BUGS
    python = ensure_environment("applications")
    for application in applications:
        for bug in BUGS[application]:
            print_time_to_verdict(python, application, bug)
        print_time_to_verdict(python, application, "", "--switches", "0")
    for application in applications:  # These take the longest.
        print_time_to_verdict(python, application, "")


if __name__ == "__main__":
    main()
