"""Reads a file that a user has named. Every failure is a `BadInput` that names the path."""

import codecs
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ninelives.harness.model.errors import BadInput, format_decode_error


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to BadInput, for a caller that streams `path` or reads files below it."""
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot read {error.filename or path}: {error.strerror}") from error


def read_user_file[T](
    path: Path, description: str, decode: Callable[[bytes], T], max_bytes: int | None = None
) -> T:
    """Return `decode` of the file's content, without a UTF-8 byte order mark.

    `description` names the format in errors, as in "a schedule". `decode` reports invalid content
    with ValueError, RecursionError or a BadInput of its own.
    """
    with translate_read_errors(path), path.open("rb") as file:
        # The limit applies to the read, since a pipe or a device has no size.
        content = file.read(-1 if max_bytes is None else max_bytes + 1)
    if max_bytes is not None and len(content) > max_bytes:
        raise BadInput(f"{path} is larger than {description} may be: {max_bytes >> 20} MB")
    try:
        return decode(content.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not {description}: {format_decode_error(error)}") from error
