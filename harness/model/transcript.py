"""A transcript: the normalized view of a run, in the entry format of the mdbase testbed.

Equal behaviour gives equal entries on every store. `storage.transcript_files` reads and writes it.
"""

import json
import math
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

import msgspec

from ninelives.harness.model.errors import BadInput

FORMAT = "ninelives-transcript"
VERSION = 1
ABSENT = "<absent>"  # The value of a key or an index that only the other side has.
# `iter_differences` recurses once for each level, and has to stay below the recursion limit.
MAX_NESTING_DEPTH = 200

EntryPhase = Literal["arrange", "act", "observe", "recover"]
EntryOutcome = Literal["succeeded", "rejected", "failed", "indeterminate", "skipped"]


class TranscriptEntry(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    sequence: int = 0
    phase: EntryPhase
    actor: str
    operation: str
    outcome: EntryOutcome
    facts: dict[str, Any]


class Transcript(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    scenario_id: str = ""
    entries: list[TranscriptEntry]


class Difference(NamedTuple):
    path: str
    left: Any
    right: Any


def number_entries(entries: Iterable[TranscriptEntry]) -> list[TranscriptEntry]:
    return [
        msgspec.structs.replace(entry, sequence=sequence)
        for sequence, entry in enumerate(entries, 1)
    ]


def iter_differences(left: Any, right: Any, path: str = "", depth: int = 0) -> Iterator[Difference]:
    """Compare JSON values depth first, by sorted keys. 1 equals 1.0, but not true; -0 is not 0."""
    if depth > MAX_NESTING_DEPTH:
        raise BadInput(f"cannot compare values nested more than {MAX_NESTING_DEPTH} deep")
    if isinstance(left, dict) and isinstance(right, dict):
        paths = {key: f"{path}.{key}".lstrip(".") for key in sorted(left.keys() | right.keys())}
    elif isinstance(left, list) and isinstance(right, list):
        paths = {index: f"{path}[{index}]" for index in range(max(len(left), len(right)))}
        left = dict(enumerate(left))
        right = dict(enumerate(right))
    else:
        if not _are_scalars_equal(left, right):
            yield Difference(path, left, right)
        return
    for key, child_path in paths.items():
        if key in left and key in right:
            yield from iter_differences(left[key], right[key], child_path, depth + 1)
        else:
            yield Difference(child_path, left.get(key, ABSENT), right.get(key, ABSENT))


def compare_transcripts(left: Transcript, right: Transcript) -> Iterator[str]:
    """Yield one line for each difference, with the operation and the check of its entry."""
    if left.scenario_id != right.scenario_id:
        yield f"scenario_id: {_format_inequality(left.scenario_id, right.scenario_id)}"
    for index, pair in enumerate(zip_longest(left.entries, right.entries)):
        entry = pair[0] or pair[1]
        name = " ".join([entry.operation, str(entry.facts.get("check", ""))]).strip()
        left_fields, right_fields = (
            msgspec.structs.asdict(side) if side else ABSENT for side in pair
        )
        for path, *values in iter_differences(left_fields, right_fields, f"entries[{index}]"):
            yield f"{path} ({name}): {_format_inequality(*values)}"


def _are_scalars_equal(left: Any, right: Any) -> bool:
    if isinstance(left, bool) != isinstance(right, bool) or left != right:
        return False
    return left != 0 or math.copysign(1, left) == math.copysign(1, right)


def _format_inequality(*values: Any) -> str:
    return " != ".join(json.dumps(value, ensure_ascii=False) for value in values)
