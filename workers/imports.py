"""Lets a new interpreter import every module that this one has imported.

This module imports only the standard library.
"""

import importlib.util
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec


def describe_imports() -> tuple[list[str], dict[str, str]]:
    """Return the arguments of `adopt_imports`: sys.path, and the origin of each module."""
    specs = {
        name: getattr(module, "__dict__", {}).get("__spec__")
        for name, module in sys.modules.copy().items()
    }
    return sys.path, {name: spec.origin or "" for name, spec in specs.items() if spec}


def adopt_imports(path: list[str], origins: dict[str, str]) -> None:
    sys.path[:] = path
    sys.meta_path.append(_FilePathFinder(origins))


def preload_modules(module_names: list[str]) -> None:
    for name in module_names:
        # A worker that needs the module reports the failure when it imports it.
        with suppress(Exception):
            importlib.import_module(name)


class _FilePathFinder:
    """Finds modules that are not on sys.path, such as those that pytest loads by file name."""

    def __init__(self, origins: dict[str, str]) -> None:
        self._origins = origins

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if self._origins.get(name, "").endswith(".py"):
            return importlib.util.spec_from_file_location(name, self._origins[name])
        if any(module_name.startswith(f"{name}.") for module_name in self._origins):
            return ModuleSpec(name, None, is_package=True)
        return None
