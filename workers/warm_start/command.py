"""Recognizes a command that runs Python code. A command in any doubtful form is not recognized."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

BOOTSTRAP_PATH = str(Path(__file__).with_name("bootstrap.py"))

_INTERPRETER_NAME = re.compile(r"python(3(\.\d+)?)?")
_SIMPLE_FLAGS = re.compile(r"-[bBEIOPqsu]+|-W.+|-X(dev|utf8|faulthandler)")
_MIN_MINOR_VERSION = 11
_MAX_SHEBANG_BYTES = 256  # The kernel's BINPRM_BUF_SIZE.


class PythonCommand(NamedTuple):
    argv: tuple[str, ...]  # As the interpreter gets it, after the kernel has applied any shebang.
    flags: tuple[str, ...]
    mode: str  # "-m", "-c" or "file".
    target_index: int  # Of the module name, the code or the path in `argv`.
    process_name: str

    @property
    def target(self) -> str:
        return self.argv[self.target_index]

    def create_bootstrap_argv(self, *arguments: str) -> list[str]:
        return [self.argv[0], *self.flags, BOOTSTRAP_PATH, *arguments]

    def create_recording_argv(self, recording_path: Path) -> list[str]:
        arguments = (str(recording_path), self.mode, str(self.target_index), *self.argv)
        return self.create_bootstrap_argv("record", *arguments)


def parse_command(argv: Sequence[str], search_path: str | None) -> PythonCommand | None:
    """`search_path` is the command's PATH, or None if it has that of this process."""
    if not (program := shutil.which(argv[0], path=search_path)):
        return None
    process_name = Path(program).name
    if not _INTERPRETER_NAME.fullmatch(process_name):
        shebang = _read_shebang(program)
        if len(shebang) == 2 and Path(shebang[0]).name == "env":
            del shebang[0]
            process_name = Path(shebang[0]).name
        if not (shebang and _INTERPRETER_NAME.fullmatch(Path(shebang[0]).name)):
            return None
        argv = [*shebang, program, *argv[1:]]
    index = 1
    while index < len(argv):
        if _SIMPLE_FLAGS.fullmatch(argv[index]):
            index += 1
        elif _SIMPLE_FLAGS.fullmatch("".join(argv[index : index + 2])) and len(argv[index]) == 2:
            index += 2
        else:
            break
    flags = tuple(argv[1:index])
    match argv[index:]:
        # Python 3.14 removes the indentation of code, and earlier versions reject it.
        case ["-m" | "-c" as mode, target, *_] if not target.lstrip("\n")[:1].isspace():
            return PythonCommand(tuple(argv), flags, mode, index + 1, process_name)
        case [path, *_] if not path.startswith("-") and _is_source_file(path):
            return PythonCommand(tuple(argv), flags, "file", index, process_name)
    return None


def is_supported_interpreter(program: str, search_path: str | None) -> bool:
    """Return whether `program` is CPython 3.11 or newer, going by the file that it links to.

    A wrapper script, such as a shim of pyenv, is not: it may treat each command differently.
    """
    path = Path(shutil.which(program, path=search_path) or program).resolve()
    match = re.fullmatch(r"python3\.(\d+)", path.name)
    is_binary = (_read_header(str(path)) or b"").startswith(b"\x7fELF")
    return is_binary and match is not None and int(match[1]) >= _MIN_MINOR_VERSION


def _read_header(path: str) -> bytes | None:
    if not (Path(path).is_file() and os.access(path, os.R_OK)):
        return None
    with Path(path).open("rb") as file:
        return file.read(_MAX_SHEBANG_BYTES)


def _read_shebang(path: str) -> list[str]:
    """Return the interpreter and, if there is one, its single argument."""
    line, newline, _ = (_read_header(path) or b"").partition(b"\n")
    if not (line.startswith(b"#!") and newline):
        return []
    return os.fsdecode(line[2:]).strip().split(maxsplit=1)


def _is_source_file(path: str) -> bool:
    """Python also runs directories, bytecode and zip files, which may start with a shebang."""
    header = _read_header(path)
    return header is not None and b"\0" not in header and b"PK\3\4" not in header
