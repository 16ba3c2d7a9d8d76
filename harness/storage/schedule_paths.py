"""Stores a schedule's paths relative to its checkout, and resolves them in another one.

A resolved schedule has the scenario's working directory in `directory`, and its `scenario`,
`factory` and `python` are relative to that. In a file, those and `working_directory` are relative
to `directory`, which is itself relative to the file if the file is in the checkout.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from msgspec.structs import replace

from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.schedule import Schedule

_CHECKOUT_MARKERS = (".git", ".hg", ".jj")


def relativize_schedule(
    schedule: Schedule, parent_directory: Path, is_in_project: bool = False
) -> Schedule:
    """Return a resolved `schedule` as it is stored in `parent_directory`.

    With `is_in_project`, that directory is known to move with the scenario's files.
    """
    parent_directory = parent_directory.resolve()
    working_directory = Path(schedule.directory).resolve()
    sources = [(working_directory / file).resolve() for file in _list_source_files(schedule)]
    base = _choose_base(sources[0] if sources else None, working_directory, parent_directory)
    project = Path(os.path.commonpath([base, parent_directory])) if is_in_project else base
    root = find_checkout(base) or project

    def relativize_path(path: str) -> str:
        # An interpreter in a virtual environment is a symbolic link, which must not be followed.
        absolute = (working_directory / path).parent.resolve() / Path(path).name
        is_portable = absolute.is_relative_to(root) or not Path(path).is_absolute()
        return os.path.relpath(absolute, base) if is_portable else path

    is_above_base = base.is_relative_to(working_directory) and not find_checkout(base)
    is_related = is_above_base or working_directory.is_relative_to(root)
    is_relative = is_in_project or parent_directory.is_relative_to(root)
    return replace(
        map_paths(schedule, relativize_path),
        directory=os.path.relpath(base, parent_directory) if is_relative else str(base),
        working_directory=os.path.relpath(working_directory, base) if is_related else ".",
    )


def resolve_schedule(stored: Schedule, path: Path, needs_scenario: bool = True) -> Schedule:
    """Return the schedule of the file at `path`, resolved in the checkout where that file is."""
    parent_directory = (path if path.is_dir() else path.parent).resolve()
    checkout = find_checkout(parent_directory)
    candidates = [
        directory
        for directory in _list_base_candidates(stored, parent_directory, checkout)
        if directory.is_dir() and not _is_in_other_checkout(directory, checkout)
    ]
    if stored.version == 1:
        stored = _relativize_version_1(stored)
    base = _select_base(stored, candidates, path if needs_scenario else None)
    working_directory = (base / stored.working_directory).resolve()
    root = find_checkout(base)
    if not working_directory.is_dir() or (root and not working_directory.is_relative_to(root)):
        working_directory = base

    return rebase_schedule(replace(stored, directory=str(base)), working_directory)


def rebase_schedule(schedule: Schedule, working_directory: Path) -> Schedule:
    """Return `schedule` with paths relative to `working_directory` instead of its `directory`."""

    def rebase_path(path: str) -> str:
        if Path(path).is_absolute():
            return path
        return os.path.relpath(Path(schedule.directory, path), working_directory)

    rebased = map_paths(schedule, rebase_path)
    return replace(rebased, directory=str(working_directory), working_directory=".")


@contextmanager
def enter_working_directory(directory: str) -> Iterator[None]:
    """Resolve relative paths and imports in `directory` instead of the current directory."""
    previous_directory = str(Path.cwd())
    target_directory = str(Path(directory).resolve())
    if target_directory == previous_directory:
        yield
        return
    previous_path = sys.path.copy()
    retained = [entry for entry in sys.path if entry not in ("", previous_directory)]
    sys.path[:] = [target_directory, *retained]
    try:
        with chdir(target_directory):
            yield
    finally:
        sys.path[:] = previous_path


def check_module_origins(origins: Iterable[str]) -> None:
    """Raise BadInput if a module of the current checkout was loaded from another one, as happens
    with an editable install or PYTHONPATH."""
    if (checkout := find_checkout(Path.cwd())) is None:
        return
    for origin in map(Path, origins):
        other_checkout = find_checkout(origin.resolve())
        if other_checkout is None or other_checkout == checkout:
            continue
        counterpart = checkout / origin.resolve().relative_to(other_checkout)
        if counterpart.exists() and not counterpart.samefile(origin):
            raise BadInput(
                f"{origin} was imported instead of {counterpart}, so the replay would test "
                "another checkout: install this one, or put it first on PYTHONPATH"
            )


def map_paths(schedule: Schedule, convert: Callable[[str], str]) -> Schedule:
    """Apply `convert` to each path in `scenario`, `factory`, `python` and `project`."""

    def convert_reference(reference: str) -> str:
        file, _, name = reference.rpartition(":")
        return f"{convert(file)}:{name}" if file.endswith(".py") else reference

    options = dict(schedule.options)
    if isinstance(factory := options.get("factory"), str):
        options["factory"] = convert_reference(factory)
    # Without a separator it is a program on PATH, or a virtual environment's directory.
    if isinstance(python := options.get("python"), str) and os.sep in python:
        options["python"] = os.path.join(os.curdir, convert(python))  # noqa: PTH118
    if isinstance(project := options.get("project"), str):
        options["project"] = convert(project)
    scenario = schedule.scenario and convert_reference(schedule.scenario)
    return replace(schedule, scenario=scenario, options=options)


def find_checkout(path: Path) -> Path | None:
    """Return the root of the innermost version-controlled tree that contains `path`."""
    for directory in (path, *path.parents):
        if any(os.path.lexists(directory / marker) for marker in _CHECKOUT_MARKERS):
            return directory
    return None


def _choose_base(source: Path | None, working_directory: Path, parent_directory: Path) -> Path:
    """Return a directory from which the path to `source` does not name the checkout itself."""
    if source is None:
        checkout = find_checkout(parent_directory)
        is_outside = checkout and not working_directory.is_relative_to(checkout)
        return checkout if checkout and is_outside else working_directory
    if checkout := find_checkout(source):
        return working_directory if find_checkout(working_directory) == checkout else checkout
    common_directory = Path(os.path.commonpath([source, parent_directory]))
    is_above_project = working_directory in common_directory.parents
    is_usable = source.is_relative_to(working_directory) and not is_above_project
    return working_directory if is_usable else source.parent


def _list_base_candidates(
    stored: Schedule, parent_directory: Path, checkout: Path | None
) -> Iterator[Path]:
    """Yield the directories to which the paths may be relative, the most trustworthy first."""
    recorded = Path(stored.directory)
    if not recorded.is_absolute():
        yield (parent_directory / recorded).resolve()
    # The file was moved, or its absolute `directory` names the checkout in which it was written.
    parts = recorded.parts[1:] if recorded.is_absolute() else ()
    for ancestor in (parent_directory, *parent_directory.parents):
        # A copy of the project is rooted below the directories that it shares with the original.
        if checkout is None and ancestor in recorded.parents:
            break
        for index in range(len(parts) + 1):
            directory = ancestor.joinpath(*parts[index:])
            if find_checkout(directory) == checkout:
                yield directory
        if ancestor == checkout:
            break
    yield Path.cwd()
    if recorded.is_absolute():
        yield recorded


def _select_base(stored: Schedule, candidates: list[Path], path: Path | None) -> Path:
    """Return the first of `candidates` that has the schedule's files. A missing one is an error
    if `path`, the schedule's own, is given."""
    files = [file for file in _list_source_files(stored) if not Path(file).is_absolute()]
    markers = [*files, *_list_module_paths(stored)]
    for environment in map(stored.options.get, ("python", "project")):
        if isinstance(environment, str) and not Path(environment).is_absolute():
            markers.append(environment)
    for marker in markers:
        if base := next((base for base in candidates if (base / marker).exists()), None):
            return base
        if marker in files and path:
            raise BadInput(
                f"{path} names {marker}, which is not in its checkout or the current directory: "
                "pass --scenario FILE.py:NAME"
            )
    return Path.cwd() if Path(stored.directory).is_absolute() else candidates[0]


def _relativize_version_1(stored: Schedule) -> Schedule:
    """Version 1 kept absolute paths as they were given."""
    recorded = Path(stored.directory)
    root = find_checkout(recorded) or recorded

    def relativize_path(path: str) -> str:
        is_inside = Path(path).is_absolute() and Path(path).is_relative_to(root)
        return os.path.relpath(path, recorded) if is_inside else path

    return map_paths(stored, relativize_path) if recorded.is_absolute() else stored


def _is_in_other_checkout(directory: Path, checkout: Path | None) -> bool:
    if checkout is None or directory.is_relative_to(checkout):
        return False
    return find_checkout(directory) is not None


def _list_sources(schedule: Schedule) -> list[str]:
    references = (schedule.scenario, *map(schedule.options.get, ("factory", "app")))
    sources = (str(reference or "").rpartition(":")[0] for reference in references)
    return [source for source in sources if source]


def _list_source_files(schedule: Schedule) -> list[str]:
    return [source for source in _list_sources(schedule) if source.endswith(".py")]


def _list_module_paths(schedule: Schedule) -> list[str]:
    modules = [source for source in _list_sources(schedule) if not source.endswith(".py")]
    stems = [module.replace(".", os.sep) for module in modules]
    return [stem + suffix for stem in stems for suffix in (".py", "/__init__.py")]
