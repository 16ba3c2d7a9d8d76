"""The directory of failing schedules that a campaign saves, and replays before its other cells.

A file's name is derived from its content, so a failure that is found again is saved only once.
"""

import hashlib
from pathlib import Path

import msgspec

from ninelives.crash.atomic_files import write_atomically
from ninelives.harness.model.formatting import create_slug
from ninelives.harness.model.schedule import Schedule
from ninelives.harness.storage.schedule_files import encode_schedule
from ninelives.harness.storage.schedule_paths import relativize_schedule


def list_saved_schedules(directory: Path) -> list[Path]:
    return sorted(directory.glob("*.json"))


def save_schedule(resolved: Schedule, directory: Path) -> Path:
    schedule = relativize_schedule(resolved, directory, is_in_project=True)
    identity = [schedule.scenario, schedule.options, schedule.violation, schedule.plan]
    digest = hashlib.sha256(msgspec.json.encode(identity, order="sorted")).hexdigest()
    prefix = create_slug(abbreviate_reference(schedule.scenario or ""), schedule.violation)
    path = directory / f"{prefix}-{digest[:8]}.json"
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        write_atomically(path, encode_schedule(schedule))
    return path


def abbreviate_reference(reference: str) -> str:
    """Shorten `dir/pay.py:broken` to `pay-broken`, for the name of a schedule or a cell."""
    return Path(reference).name.replace(".py:", "-")
