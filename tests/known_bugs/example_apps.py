"""Runs the applications in examples/, each with one of its bugs or with none."""

import json
import os
import subprocess
import sys
from pathlib import Path

EXAMPLES_DIRECTORY = Path(__file__).resolve().parents[2] / "examples"
# For each application, the values of its variable BUG.
BUGS = {
    "django_shop": ["lost-task", "early-task", "double-charge"],
    "fastapi_wallet": ["race", "two-commits"],
    "sqlalchemy_outbox": ["early-delete", "no-autoclaim", "no-deduplication"],
}


def run_ninelives(python, application, bug, *arguments):
    """Return the result as JSON. `python` is the interpreter of the environment `applications`."""
    process = subprocess.run(
        [sys.executable, "-m", "ninelives", *arguments, "--json"],
        cwd=EXAMPLES_DIRECTORY / application,
        env=os.environ | {"BUG": bug, "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
    )
    return json.loads(process.stdout)
