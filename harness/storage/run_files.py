"""The files of a run, and the transaction in which a new run replaces the previous one.

Just before its first write, a run renames the previous run's files into a backup directory. The
transaction commits if the new run records data, and rolls back otherwise. After a SIGKILL, the next
reader or run ends it by the same rule. The backup's name determines whose files are outside it:

    no backup            one run's
    PARTIAL_BACKUP       the previous run's, on their way in or out
    BACKUP               the new run's
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from ninelives.crash.atomic_files import remove_atomically, remove_temp_files
from ninelives.harness.model import history
from ninelives.harness.model.history import EventKind
from ninelives.harness.model.result import Result
from ninelives.harness.storage import history_files, schedule_files
from ninelives.harness.storage.directory_lock import DirectoryLockedError, lock_directory
from ninelives.harness.storage.transcript_files import TRANSCRIPT_FILE
from ninelives.workers.context import JOURNAL_DIRECTORY_NAME
from ninelives.workers.output_capture import LOG_DIRECTORY_NAME, is_log_file

RESULT_FILE = "result.json"
REPORT_FILE = "report.html"
BACKUP = ".ninelives-previous"
PARTIAL_BACKUP = ".ninelives-previous-moving"

_RUN_FILES = (
    RESULT_FILE,
    REPORT_FILE,
    TRANSCRIPT_FILE,
    schedule_files.SCHEDULE_FILE,
    history_files.HISTORY_FILE,
    JOURNAL_DIRECTORY_NAME,
    LOG_DIRECTORY_NAME,
)
_SETUP_WORKERS = ("setup", "harness")  # The names under which a set-up command and a hook record.
# A history with more records than this has data, whoever recorded it.
_MAX_EMPTY_RECORDS = 1000


def begin_replacement(directory: Path) -> None:
    """Back up the previous run, before the first write. A second call does nothing."""
    if (directory / BACKUP).exists():
        return
    (directory / PARTIAL_BACKUP).mkdir(exist_ok=True)
    _move_run_files(directory, directory / PARTIAL_BACKUP)
    (directory / PARTIAL_BACKUP).rename(directory / BACKUP)
    (directory / LOG_DIRECTORY_NAME).mkdir()


def reset_journals(directory: Path) -> None:
    """Prepare `directory` for a trial, which supersedes the run's earlier trials."""
    begin_replacement(directory)
    remove_atomically(directory / JOURNAL_DIRECTORY_NAME)


def end_replacement(directory: Path) -> None:
    """Commit or roll back. The caller holds the lock. After a SIGKILL it can be called again."""
    backup = directory / BACKUP
    partial_backup = directory / PARTIAL_BACKUP
    if backup.exists():
        if has_new_file(directory, RESULT_FILE) or has_new_data(directory):
            remove_atomically(backup)
        else:
            for name in _RUN_FILES:
                remove_atomically(directory / name)
            backup.rename(partial_backup)
    if partial_backup.exists():
        _move_run_files(partial_backup, directory)
        partial_backup.rmdir()
    remove_temp_files(directory)


def recover_run(path: Path) -> None:
    """Call before reading `path`, a run's directory or a file in it, in case it was killed."""
    directory = path.parent if path.name in _RUN_FILES and not path.is_dir() else path
    # A live run ends its own transaction, and a read-only directory is read as it is.
    with suppress(DirectoryLockedError, OSError):
        if (directory / BACKUP).exists() or (directory / PARTIAL_BACKUP).exists():
            with lock_directory(directory):
                end_replacement(directory)


def has_previous_run(directory: Path) -> bool:
    backup = directory / BACKUP
    return _is_run(backup if backup.exists() else directory)


def has_new_file(directory: Path, name: str) -> bool:
    return (directory / BACKUP).exists() and (directory / name).exists()


def has_new_data(directory: Path) -> bool:
    """Return whether the new run has recorded more than its set-up and its workers' starts."""
    if not (directory / BACKUP).exists():
        return False
    journals = directory / JOURNAL_DIRECTORY_NAME
    for journal in journals.glob("*.*.*"):
        if journal.name.rsplit(".", 2)[0] not in _SETUP_WORKERS and any(_read_lines(journal)):
            return True
    journal_names = (history_files.ORCHESTRATOR_JOURNAL, history_files.SEGMENTS_JOURNAL)
    paths = (directory / history_files.HISTORY_FILE, *(journals / name for name in journal_names))
    return any(_has_workload_records(path) for path in paths if path.exists())


def find_foreign_file(directory: Path) -> Path | None:
    """Return a file that a run would replace, and that no run has created."""
    paths = [path for path in (directory / LOG_DIRECTORY_NAME).glob("*") if not is_log_file(path)]
    if not _is_run(directory):
        paths += (directory / name for name in _RUN_FILES if name != LOG_DIRECTORY_NAME)
    if not (directory / LOG_DIRECTORY_NAME).is_dir():
        paths.append(directory / LOG_DIRECTORY_NAME)
    return next(filter(Path.exists, paths), None)


def _is_run(directory: Path) -> bool:
    if (directory / JOURNAL_DIRECTORY_NAME / history_files.ORCHESTRATOR_JOURNAL).exists():
        return True
    with suppress(FileNotFoundError, IsADirectoryError, ValueError):
        return bool(msgspec.json.decode((directory / RESULT_FILE).read_bytes(), type=Result).out)
    # A run that was killed between saving its history and saving its result.
    with (
        suppress(FileNotFoundError, IsADirectoryError),
        (directory / history_files.HISTORY_FILE).open("rb") as file,
    ):
        prefix = b'{"type":"run","format":"%s"' % history.FORMAT.encode()
        return file.read(len(prefix)) == prefix and (directory / LOG_DIRECTORY_NAME).is_dir()
    return False


def _move_run_files(source: Path, destination: Path) -> None:
    for name in _RUN_FILES:
        with suppress(FileNotFoundError):
            (source / name).rename(destination / name)


def _has_workload_records(path: Path) -> bool:
    for index, line in enumerate(islice(_read_lines(path), 1, None)):
        record = msgspec.json.decode(line)
        is_setup = record.get("worker") in _SETUP_WORKERS
        if index == _MAX_EMPTY_RECORDS or not (is_setup or record.get("kind") == EventKind.START):
            return True
    return False


def _read_lines(path: Path) -> Iterator[bytes]:
    """Yield complete lines. A journal ends in zeros, and so does a line that a SIGKILL cut."""
    with path.open("rb") as file:
        for line in file:
            if b"\0" in line or not line.endswith(b"\n"):
                return
            yield line
