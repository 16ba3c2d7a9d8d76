"""Names file operations alike in every trial. The labels are part of stored schedules. Pure."""

import os
import re
from collections.abc import Mapping

from ninelives.crash.protocols.normalization import (
    MAX_LABEL_CHARACTERS,
    ValueFormatter,
    truncate_line,
)
from ninelives.crash.redaction import Redactor
from ninelives.crash.syscalls.file_operations import Verb
from ninelives.harness.model.schedule import Point

_LABEL = re.compile(r"(\S+: )?(file|SQLite) ")
_TEMPORARY_NAME = re.compile(r"tmp|temp(?![a-z])|\.part$", re.IGNORECASE)
# In a temporary name: what follows "tmp", a long part after the first, and a pid.
_RANDOM_PART = re.compile(r"(?<=tmp)[-_.]?\w{6,}|(?<=\w\.)[\w-]{6,}|\d+")
_MIXED_TOKEN = re.compile(r"(?=[a-z0-9]{6})[a-z0-9]*\d[a-z]+\d[a-z0-9]*", re.IGNORECASE)


def is_file_point(point: Point) -> bool:
    return point.side != "at" and _LABEL.match(point.label) is not None


class FileLabeler:
    def __init__(
        self, shared_directory: str, sqlite_directories: Mapping[str, str], redactor: Redactor
    ) -> None:
        """`sqlite_directories` maps each to the prefix of its service's labels."""
        self._shared_directory = shared_directory
        self._sqlite_directories = sqlite_directories
        self._format_label = ValueFormatter(redactor).format_label
        self._private_paths: set[str] = set()

    def add_private_path(self, path: str) -> None:
        """`path` was created as mkstemp and mkdtemp do, so any part of its name may be random."""
        self._private_paths.add(path)

    def format_label(self, verb: Verb, paths: tuple[str, ...]) -> str:
        text = verb.value if verb in (Verb.BEGIN, Verb.COMMIT) else f"file {verb}"
        for directory, prefix in self._sqlite_directories.items():
            if paths[0].startswith(f"{directory}/"):  # The file's name differs between trials.
                return prefix + text
        names = " to ".join(map(self._format_path, paths))
        return truncate_line(f"{text} {names}", MAX_LABEL_CHARACTERS)

    def _format_path(self, path: str) -> str:
        if path == self._shared_directory:
            return "."
        if not path.startswith(f"{self._shared_directory}/"):
            return "<outside>"
        directory, _, name = path.rpartition("/")
        name = "<temporary>" if path in self._private_paths else self._format_name(name)
        is_top_level = directory == self._shared_directory
        return name if is_top_level else f"{self._format_path(directory)}/{name}"

    def _format_name(self, name: str) -> str:
        if _TEMPORARY_NAME.search(name):
            name = _RANDOM_PART.sub("<id>", name)
        masked_name = _MIXED_TOKEN.sub("<id>", self._format_label(os.fsencode(name)))
        return re.sub(r"<id>([\w-]*<id>)+", "<id>", masked_name)
