"""The mdbase testbed adapter for the built-in engines, and the project's own testbed suite."""

from pathlib import Path

SUITE_DIRECTORY = Path(__file__).parent / "suite"
