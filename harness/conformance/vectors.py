"""Reads vector files: one JSON schedule per line, with the results that a backend must return.

A file that is read has at least one vector, and its vectors' names are unique.
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from ninelives.harness.model.errors import BadInput, format_decode_error
from ninelives.harness.storage.user_files import translate_read_errors

# Bounds the memory used on a file that has no line breaks.
MAX_LINE_CHARACTERS = 16 * 2**20


class Vector(msgspec.Struct, frozen=True):
    """A suite subclasses this to add its steps, and validates them in `__post_init__`."""

    name: str


def read_vectors[V: Vector](path: Path, vector_type: type[V]) -> list[V]:
    decoder = msgspec.json.Decoder(vector_type)
    vectors: dict[str, V] = {}
    for line_number, line in _iter_numbered_lines(path):
        try:
            vector = decoder.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadInput(
                f"{path}, line {line_number}: not a schedule: {format_decode_error(error)}"
            ) from None
        if vectors.setdefault(vector.name, vector) is not vector:
            raise BadInput(f"{path}, line {line_number}: a second schedule named {vector.name!r}")
    if not vectors:
        raise BadInput(f"{path} holds no schedule")
    return list(vectors.values())


def _iter_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with translate_read_errors(path), path.open(encoding="utf-8-sig") as file:
            for line_number, line in enumerate(
                iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1
            ):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise BadInput(f"{path}, line {line_number}: longer than the limit of 16 MiB")
                if line.strip():
                    yield line_number, line
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text: save it as UTF-8") from None
