"""Finds the user's own files, as opposed to installed libraries, for sending to another host.

A worker may import a module that the process which plans the run never loads. Such modules are
found by parsing import statements. No user code runs here.
"""

import os
import pkgutil
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from ninelives.harness.model.scenario import Scenario
from ninelives.harness.user_code.import_parser import parse_imports, parse_module_reference
from ninelives.workers import imports

type Paths = Iterable[str | os.PathLike[str]]

_LIBRARY_DIRECTORY_NAMES = ("/site-packages/", "/dist-packages/")
_INSTALLATION_PREFIXES = (
    sys.modules["ninelives"].__path__[0] + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "scripts")),
)
# A directory with one of these entries is a virtual environment, not a namespace package.
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


def find_required_files(paths: Paths) -> list[Path]:
    """Return the files in `paths`, those below its directories, and the user's loaded modules."""
    absolute_paths = {*map(_make_absolute, paths), *map(Path, get_user_modules().values())}
    files = {path for path in absolute_paths if not path.is_dir()}
    for directory in absolute_paths - files:
        descendants = (path for path in directory.rglob("*") if "__pycache__" not in path.parts)
        files.update(filter(Path.is_file, descendants))
    return sorted(files)


def find_imported_files(required_files: Sequence[Path]) -> list[Path]:
    """Return the other user modules that `required_files` import, directly or indirectly.

    The search is breadth-first, so that a size limit drops the most distant modules.
    """
    queue = [file for file in required_files if file.suffix == ".py"]
    required_count = len(queue)
    search_path = _get_search_path(queue)
    visited_files = set(queue)
    visited_names: set[str] = set()
    top_level_names = _list_top_level_names(search_path)
    for file in queue:
        for name, level in parse_imports(file.read_bytes()):
            if level:
                directories = list(file.parents)[level - 1 : level]
            elif name not in visited_names and name.partition(".")[0] in top_level_names:
                directories = search_path
                visited_names.add(name)
            else:
                continue
            for module_file in _find_module_files(name, directories):
                if module_file not in visited_files:
                    visited_files.add(module_file)
                    queue.append(module_file)
    return queue[required_count:]


def find_command_files(scenario: Scenario) -> list[str]:
    """Return the arguments of the scenario's commands that are user files, such as scripts."""
    module_directories = {Path(origin).parent for origin in get_user_modules().values()}

    def is_user_file(argument: str) -> bool:
        path = Path(argument)
        is_in_project = not path.is_absolute() or not module_directories.isdisjoint(path.parents)
        return is_in_project and path.is_file() and not _is_installed(_make_absolute(path))

    return sorted(filter(is_user_file, _get_command_arguments(scenario)))


def find_command_modules(scenario: Scenario) -> list[Path]:
    """Return the user modules that the scenario's commands name, as `python -m shop.jobs` does."""
    names = set()
    for argument in _get_command_arguments(scenario):
        if name := parse_module_reference(argument):
            names.add(name)
        else:  # It may be the program of `python -c`.
            names.update(name for name, level in parse_imports(argument) if not level)
    if not names:
        return []
    search_path = _get_search_path(map(Path, get_user_modules().values()))
    return sorted({file for name in names for file in _find_module_files(name, search_path)})


def get_user_modules() -> dict[str, str]:
    """Return the file of each loaded module that is not installed, by the module's name."""
    _, origins = imports.describe_imports()
    return {
        name: origin
        for name, origin in origins.items()
        if origin.endswith(".py") and not _is_installed(origin) and Path(origin).is_file()
    }


def list_importable_files() -> list[str]:
    """Return the file that each top-level import of the user's own code would load."""
    names = {module.name for module in pkgutil.iter_modules(map(str, get_user_import_path()))}
    specs = map(PathFinder.find_spec, names)
    return [
        spec.origin for spec in specs if spec and spec.origin and not _is_installed(spec.origin)
    ]


def get_user_import_path() -> list[Path]:
    return [path for path in map(_make_absolute, sys.path) if not _is_installed(path)]


def _get_command_arguments(scenario: Scenario) -> set[str]:
    workers = scenario.all_workers + scenario.lifecycle_workers
    commands = (worker.task for worker in workers if not callable(worker.task))
    return {os.fspath(argument) for command in commands for argument in command}


def _get_search_path(files: Iterable[Path]) -> list[Path]:
    """Any of `files` may run as a script, which puts its directory on `sys.path`."""
    directories = [*(file.parent for file in files), Path.cwd(), *get_user_import_path()]
    return [directory for directory in dict.fromkeys(directories) if not _is_installed(directory)]


def _list_top_level_names(search_path: Iterable[Path]) -> set[str]:
    """Most imports are of libraries. This set rules those out without a system call for each."""
    return {path.stem for directory in search_path for path in directory.glob("*")}


def _find_module_files(name: str, search_path: Iterable[Path]) -> Iterator[Path]:
    """Yield the files that importing or running `name` could load, its packages' included.

    The last parts of `name` may be attributes. Every directory of `search_path` is searched, since
    a worker's own `sys.path` may have another order.
    """
    for directory in search_path:
        candidates = []
        for part in name.split("."):
            candidates.append(directory / f"{part}.py")
            directory = directory / part
            if not _is_package(directory):
                break
            candidates.append(directory / "__init__.py")
        else:
            candidates.append(directory / "__main__.py")
        yield from (path for path in candidates if path.is_file() and os.access(path, os.R_OK))


def _is_package(path: Path) -> bool:
    if not path.is_dir() or _is_installed(path):
        return False
    is_environment = any((path / marker).exists() for marker in _ENVIRONMENT_MARKERS)
    return not is_environment or (path / "__init__.py").exists()


def _is_installed(path: str | Path) -> bool:
    text = f"{path}/"
    is_library = any(name in text for name in _LIBRARY_DIRECTORY_NAMES)
    return is_library or text.startswith(_INSTALLATION_PREFIXES)


def _make_absolute(path: str | os.PathLike[str]) -> Path:
    # Symbolic links are not resolved: the other host opens each file by the name that it has here.
    return Path(os.path.abspath(path))  # noqa: PTH100
