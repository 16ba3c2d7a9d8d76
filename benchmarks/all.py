"""Runs the benchmarks named on the command line, or all of them, one at a time."""

import subprocess
import sys
from pathlib import Path


def main() -> None:
    directory = Path(__file__).parent
    all_names = {path.stem for path in directory.glob("*.py")} - {"all", "measure"}
    for name in sys.argv[1:] or sorted(all_names):
        print(f"\n{name}", flush=True)
        subprocess.run([sys.executable, directory / f"{name}.py"], check=True)


if __name__ == "__main__":
    main()
