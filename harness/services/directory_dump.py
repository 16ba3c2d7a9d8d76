"""Reads the files of a directory, for a comparison of final states."""

import gzip
import stat
import zlib
from contextlib import suppress
from pathlib import Path

from ninelives.harness.model.state_dump import StateDump
from ninelives.harness.services.sqlite_dump import dump_database, read_last_ids

_SQLITE_HEADER = b"SQLite format 3\0"
_SQLITE_SUFFIXES = ("-wal", "-shm", "-journal")
_GZIP_HEADER = b"\x1f\x8b"


def dump_directory(directory: Path) -> StateDump:
    dump = StateDump()
    paths = sorted(directory.rglob("*"))
    databases = [path for path in paths if _is_database(path)]
    ignored = {Path(f"{path}{suffix}") for path in databases for suffix in _SQLITE_SUFFIXES}
    for path in (path for path in paths if path not in ignored):
        name = str(path.relative_to(directory))
        if path.is_symlink():
            dump.add_record("link", name, str(path.readlink()))
        elif path in databases:
            dump.add_dump(dump_database(path), f"{name} ")
        elif path.is_file():
            # Other bits depend on the umask, and would add a line to the report of each file.
            if path.stat().st_mode & stat.S_IXUSR:
                dump.add_record("executable", name, "")
            # The last element is what follows the last newline, so an empty file has one too.
            for position, line in enumerate(_read_content(path).split(b"\n")):
                dump.add_record("file", name, line, position)
        elif path.is_dir():
            dump.add_record("directory", name, "")
    return dump


def read_directory_ids(directory: Path) -> dict[str, int]:
    """Return the highest generated ids of its databases, named as in `dump_directory`."""
    return {
        f"{path.relative_to(directory)} {table}": last_id
        for path in filter(_is_database, directory.rglob("*"))
        for table, last_id in read_last_ids(path).items()
    }


def _is_database(path: Path) -> bool:
    if not path.is_file(follow_symlinks=False):
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def _read_content(path: Path) -> bytes:
    """A gzip header has a time, which could not be told from the compressed content."""
    content = path.read_bytes()
    if content.startswith(_GZIP_HEADER):
        with suppress(OSError, EOFError, zlib.error):
            return gzip.decompress(content)
    return content
