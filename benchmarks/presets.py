"""The time to a verdict for each queue preset, beside that of the first release.

`presets.py [--runs N] [PRESET ...]`. With several runs it also reports whether each tried the same
schedules. The release needs libfaketime, without which it waits for leases in real time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measure import print_figure

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests/known_bugs"))
from environments import PRESET_PINS, ensure_environment  # noqa: E402

RELEASE_COMMIT = "1a1e3e2"
RELEASE_PRESETS = ["rq", "celery", "dramatiq", "arq", "procrastinate", "pgqueuer"]
MIN_SPEEDUP = 5


def extract_release(directory: Path) -> Path:
    """Return the directory from which it is imported."""
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=ROOT)
    subprocess.run(["tar", "--extract", "--directory", directory], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", directory], check=True)
    return directory / "src"


def explore_preset(name: str, import_directory: Path) -> tuple[float, dict[str, Any]]:
    python = ensure_environment(PRESET_PINS[name])
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "ninelives", "explore", name, "--python", python, "--json"]
        variables = os.environ | {"PYTHONPATH": str(import_directory)}
        started_at = time.perf_counter()
        process = subprocess.run(command, cwd=directory, env=variables, capture_output=True)
        return time.perf_counter() - started_at, json.loads(process.stdout)


def describe_result(seconds: float, result: dict[str, Any]) -> str:
    counts = f"{result['stats']['schedules']} schedules, {len(result['sweep'])} points"
    return f"{result['verdict']} in {seconds:.1f} s ({counts})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", choices=RELEASE_PRESETS)
    parser.add_argument("--runs", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        release_directory = extract_release(Path(directory))
        for name in arguments.presets or RELEASE_PRESETS:
            release_seconds, release_result = explore_preset(name, release_directory)
            runs = [explore_preset(name, ROOT / "src") for _ in range(arguments.runs)]
            seconds = statistics.median(seconds for seconds, _ in runs)
            detail = (
                f"{describe_result(seconds, runs[0][1])}; "
                f"release: {describe_result(release_seconds, release_result)}"
            )
            print_figure(name, release_seconds / seconds, at_least=MIN_SPEEDUP, detail=detail)
            if len(runs) > 1:
                searches = {repr((each["stats"]["schedules"], each["sweep"])) for _, each in runs}
                print_figure(f"{name}: distinct searches", len(searches), "", at_most=1)


if __name__ == "__main__":
    main()
