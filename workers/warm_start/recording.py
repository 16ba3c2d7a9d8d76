"""Selects, from what `import_recorder.py` has recorded, the modules that a template may import."""

import io
import marshal
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple


class ModuleRecord(NamedTuple):
    start_index: int  # Imports are recorded when they end, but must be repeated as they began.
    name: str
    origin: str | None
    dependencies: set[str]
    variables: set[str]  # The environment variables that the import has read.
    hazard: str
    has_failed: bool


def parse_recording(data: bytes) -> list[ModuleRecord]:
    records = []
    stream = io.BytesIO(data)
    with suppress(EOFError, ValueError, TypeError):  # A kill may have cut the last record short.
        while True:
            records.append(ModuleRecord(*marshal.load(stream)))
    return sorted(records, key=lambda record: record.start_index)


def select_modules(
    records: Sequence[ModuleRecord], volatile_variables: Collection[str], main_module: str | None
) -> list[ModuleRecord]:
    """Return the imports that have no hazard, directly or through a dependency, in their order.

    `main_module` is the argument of `-m`, which has to run as `__main__` before it is imported.
    """
    recorded_names = {record.name for record in records}
    importers = defaultdict(list)
    pending_names = [f"{main_module}.__main__"]
    for record in records:
        is_main = record.name == main_module and not (record.origin or "").endswith("__init__.py")
        if record.hazard or is_main or not record.variables.isdisjoint(volatile_variables):
            pending_names.append(record.name)
        pending_names += record.dependencies - recorded_names
        for dependency in record.dependencies:
            importers[dependency].append(record.name)
    excluded_names = set()
    while pending_names:
        if (name := pending_names.pop()) not in excluded_names:
            excluded_names.add(name)
            pending_names += importers[name]
    selected = {record.name: record for record in records if record.name not in excluded_names}
    return [record for record in selected.values() if not record.has_failed]


def depends_on_hash_seed(records: Sequence[ModuleRecord]) -> bool:
    """The recorder writes a record for `__main__` if the app calls `hash`."""
    return any(record.name == "__main__" for record in records)


def count_early_spawns(records: Sequence[ModuleRecord]) -> int:
    """Return how many interpreters `multiprocessing` has started before the first connection.

    The recorder writes a record for `__mp_main__` at each, with the count so far as its index.
    """
    return max(
        (record.start_index for record in records if record.name == "__mp_main__"), default=0
    )
