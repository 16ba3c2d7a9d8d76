"""The errors that are not bugs of the harness. Each has an exit status and a one-line message."""

import errno

_OUT_OF_MEMORY = "out of memory: shorten the run, use fewer workers or jobs, or raise `ulimit -v`"
_RESOURCE_MESSAGES = {
    errno.ENOMEM: _OUT_OF_MEMORY,
    errno.EMFILE: "out of file descriptors: use fewer workers or jobs, or raise `ulimit -n`",
    errno.ENFILE: "out of file descriptors: the system has reached fs.file-max",
    errno.ENOSPC: "out of disk space in the output directory or in TMPDIR",
    errno.EDQUOT: "the disk quota is exceeded in the output directory or in TMPDIR",
    errno.EFBIG: "a file has reached the size limit: raise `ulimit -f`",
}
# Python, the dynamic loader and other processes report these as text, without an errno.
_RESOURCE_MESSAGES_BY_TEXT = {
    "can't start new thread": "out of memory or threads: raise `ulimit -v` or `ulimit -u`",
    "failed to map segment": _OUT_OF_MEMORY,
    "cannot map zero-fill pages": _OUT_OF_MEMORY,
    "MemoryError": _OUT_OF_MEMORY,
    "Cannot allocate memory": _OUT_OF_MEMORY,
    "Too many open files": _RESOURCE_MESSAGES[errno.EMFILE],
}


class NinelivesError(Exception):
    """A problem that is neither a violated guarantee nor a bug in the harness."""

    exit_status = 3


class BadInput(NinelivesError):
    """Wrong usage, or a scenario, file or factory that cannot be used."""

    exit_status = 2


class ServerUnavailable(NinelivesError):
    """A server that is not installed, did not start or cannot be reached."""


def describe_resource_error(error: BaseException) -> str | None:
    """Return a message that names the exhausted resource behind `error`, if there is one."""
    message = _find_resource_message(error)
    if message and isinstance(error, NinelivesError):
        return str(error) if message in str(error) else f"{error}; {message}"
    return message


def _find_resource_message(error: BaseException | None) -> str | None:
    while error is not None:
        if isinstance(error, MemoryError):
            return _OUT_OF_MEMORY
        if isinstance(error, OSError) and error.errno in _RESOURCE_MESSAGES:
            return _RESOURCE_MESSAGES[error.errno]
        for text, message in _RESOURCE_MESSAGES_BY_TEXT.items():
            if text in str(error):
                return message
        error = error.__cause__ or error.__context__
    return None


def format_decode_error(error: object) -> str:
    """The message of a RecursionError describes the decoder's stack, not the input."""
    return "values are nested too deeply" if isinstance(error, RecursionError) else str(error)


def check_version(path: object, actual: object, expected: int) -> None:
    """Raise BadInput unless the format version of the file at `path` is `expected`."""
    if actual != expected:
        raise BadInput(
            f"{path} has format version {actual!r}; this release reads version {expected}"
        )
