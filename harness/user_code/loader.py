"""Loads a user's object from `MODULE:NAME` or `FILE.py:NAME`.

Each file is imported once, under a timeout, and every failure to load it is BadInput.
"""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any
from zlib import crc32

from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.formatting import format_suggestion
from ninelives.harness.user_code.calls import call_with_timeout
from ninelives.harness.user_code.errors import format_exception

# A scenario may import a large framework from a cold disk. This only bounds a hang.
IMPORT_TIMEOUT_SECONDS = 30


def load_object(
    reference: str, description: str, timeout_seconds: float = IMPORT_TIMEOUT_SECONDS
) -> Any:
    """`description` names the object in error messages, such as "scenario" or "factory"."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise BadInput(f"name the {description} as MODULE:NAME or FILE.py:NAME, not {reference!r}")
    prefix = f"cannot load the {description} {reference}"
    if source.endswith(".py") and not Path(source).is_file():
        raise BadInput(f"{prefix}: there is no file {source}")
    try:
        # Standard output is reserved for results.
        with redirect_stdout(sys.stderr):
            value: Any = call_with_timeout(lambda: _import_source(source), timeout_seconds)
    except (Exception, SystemExit) as error:
        raise BadInput(f"{prefix}: {format_exception(error)}") from error
    for attribute in name.split("."):
        if not hasattr(value, attribute):
            suggestion = format_suggestion(attribute, dir(value))
            raise BadInput(f"{prefix}: {source} has no {attribute}{suggestion}")
        value = getattr(value, attribute)
    return value


def check_module_names(scenario_files: Iterable[Path]) -> None:
    """Raise BadInput if one import would mean different modules to two of the files. One process
    loads them all, and would give each the same module."""
    modules: dict[str, Path] = {}
    for file in scenario_files:
        nodes = ast.walk(ast.parse(file.read_bytes()))
        for name in {name for node in nodes for name in _list_imported_packages(node)}:
            spec = PathFinder.find_spec(name, [str(file.resolve().parent)])
            origin = spec and spec.origin and Path(spec.origin)
            if origin and modules.setdefault(name, origin) != origin:
                raise BadInput(
                    f"the module name {name} means both {modules[name]} and {origin}: "
                    "rename one, or give their scenarios separate campaign files"
                )


def _list_imported_packages(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name.partition(".")[0] for alias in node.names]
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        return [node.module.partition(".")[0]]
    return []


def _import_source(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    path = Path(source).resolve()
    if (directory := str(path.parent if is_file else Path.cwd())) not in sys.path:
        sys.path.insert(0, directory)
    if not is_file:
        return importlib.import_module(source)
    # The file's stem could shadow a library that the file or ninelives imports.
    name = f"_ninelives_file_{crc32(bytes(path)):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
