"""The inputs that a cell was observed to use, and the test for whether any has changed.

A manifest is valid in another session on the same host, so it names no temporary directory.
"""

import hashlib
import os
import re
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec

from ninelives.crash.syscalls.access_log import MAX_ENTRIES, Access, read_signature
from ninelives.harness.executors.remote_root import get_remote_root
from ninelives.harness.services import get_external_driver, is_url

# A larger file is compared by inode, size and timestamps, so that resuming stays fast.
MAX_HASHED_BYTES = 256 << 20
PROCESS_CHANGED = "the interpreter, sys.path, working directory or an environment variable changed"

# These differ between two terminals, logins or CI jobs. Every other variable is an input,
# since getenv cannot be observed.
_SESSION_VARIABLE = re.compile(
    r"_|PWD|OLDPWD|SHLVL|TMPDIR|COLUMNS|LINES|DISPLAY|WINDOWID|STY|GPG_TTY|PYTEST_CURRENT_TEST"
    r"|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID|HOSTNAME|MAKEFLAGS|MAKELEVEL|MFLAGS"
    r"|(TERM|COLORTERM|TMUX|SSH|XDG_SESSION|DBUS|GNOME|KITTY|KONSOLE|WEZTERM|ALACRITTY|WT|VSCODE"
    r"|GITHUB|RUNNER|ACTIONS|CI_JOB|CI_PIPELINE|CI_RUNNER|DASK)(_.*)?"
)
_DASK_WORKER_DIRECTORY = re.compile(r".*/dask-scratch-space[^/]*/worker-[^/]+")


class Input(msgspec.Struct, frozen=True, array_like=True):
    access: Access
    path: bytes  # Not necessarily UTF-8. It may start with a placeholder of `_get_placeholders`.
    state: str


class Manifest(msgspec.Struct, frozen=True):
    """Contains only paths and digests, so no password and no file content."""

    process_digest: str
    server_digest: str
    inputs: tuple[Input, ...]


def create_input(access: Access, path: str) -> Input:
    return Input(access, os.fsencode(_insert_placeholders(path)), read_state(access, path))


def find_change(manifest: Manifest, store: str) -> str | None:
    """Return what differs from `manifest` on this host, or None if nothing does."""
    if manifest.process_digest != compute_process_digest():
        return PROCESS_CHANGED
    if manifest.server_digest != compute_server_digest(store):
        return "the external server changed, or cannot be reached"
    for recorded in manifest.inputs:
        path = os.fsdecode(recorded.path)
        for placeholder, directory in _get_placeholders().items():
            if path.startswith(placeholder):
                path = directory + path.removeprefix(placeholder)
        if read_state(recorded.access, path) != recorded.state:
            return f"{path.removeprefix(get_remote_root())} changed"
    return None


def compute_process_digest() -> str:
    """Digest what a cell inherits from this process."""
    variables = [item for item in os.environ.items() if not _SESSION_VARIABLE.fullmatch(item[0])]
    # `python -m` puts the working directory on sys.path, and the console script its own.
    launch_directories = ("", str(Path.cwd()), str(Path(sys.executable).parent))
    import_path = [entry for entry in sys.path if entry not in launch_directories]
    paths = [sys.executable, __file__, str(Path.cwd()), *import_path]
    return _compute_digest([sys.version, sorted(variables), [*map(_insert_placeholders, paths)]])


def compute_server_digest(store: str) -> str | None:
    """Return None if `store` is the URL of a server that does not report its version.

    A private server needs no digest: its programs are among the inputs.
    """
    if not is_url(store):
        return ""
    description = get_external_driver(store).describe_server(store)
    return None if description is None else _compute_digest(description)


def read_state(access: Access, path: str) -> str:
    """Unlike a signature, a state is equal for a copy of a file, or after `touch`."""
    signature = read_signature(access, path)
    if access != Access.FILE:
        return signature
    return _read_link_target(path) + _read_content_state(path, signature)


@lru_cache(MAX_ENTRIES)
def _read_content_state(path: str, signature: str) -> str:
    if signature.isalpha():  # It is not a regular file.
        return signature
    with suppress(OSError), Path(path).open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size <= MAX_HASHED_BYTES:
            return f"{status.st_mode & 0o777:o} {hashlib.file_digest(file, 'sha256').hexdigest()}"
    return signature


def _read_link_target(path: str) -> str:
    try:
        return f"{_compute_digest(str(Path(path).readlink()))} "
    except OSError:
        return ""


def _get_placeholders() -> dict[str, str]:
    """Name the temporary directories that differ between two sessions on a Dask worker."""
    worker_directory = next(filter(_DASK_WORKER_DIRECTORY.fullmatch, sys.path), "")
    return {"{mirror}": get_remote_root(), "{dask}": worker_directory}


def _insert_placeholders(path: str) -> str:
    for placeholder, directory in _get_placeholders().items():
        if directory and f"{path}/".startswith(f"{directory}/"):
            return placeholder + path.removeprefix(directory)
    return path


def _compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
