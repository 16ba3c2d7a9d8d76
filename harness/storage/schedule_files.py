"""Reads and writes `schedule.json`. Its paths are relative, as `schedule_paths` describes."""

from pathlib import Path

import msgspec

from ninelives.crash.atomic_files import write_atomically
from ninelives.harness.model.errors import check_version
from ninelives.harness.model.schedule import VERSION, Schedule
from ninelives.harness.storage.schedule_paths import relativize_schedule
from ninelives.harness.storage.user_files import read_user_file

SCHEDULE_FILE = "schedule.json"
# A schedule is decoded in memory, so a wrong path, such as a history's, is refused by its size.
MAX_SCHEDULE_BYTES = 64 << 20


def encode_schedule(schedule: Schedule) -> bytes:
    return msgspec.json.format(msgspec.json.encode(schedule)) + b"\n"


def write_schedule(resolved: Schedule, directory: Path) -> None:
    content = encode_schedule(relativize_schedule(resolved, directory))
    write_atomically(directory / SCHEDULE_FILE, content)


def read_schedule(path: Path) -> Schedule:
    """`path` is a schedule or a run's directory."""
    path = path / SCHEDULE_FILE if path.is_dir() else path

    def decode_schedule(content: bytes) -> Schedule:
        fields = msgspec.json.decode(content, type=dict)
        if fields.get("version") != 1:  # `exploration.migration` converts a plan of version 1.
            check_version(path, fields.get("version", VERSION), VERSION)
        return msgspec.convert(fields, Schedule)

    return read_user_file(path, "a schedule", decode_schedule, MAX_SCHEDULE_BYTES)
