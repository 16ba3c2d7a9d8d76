"""Lists the modules that Python source may import, from its syntax tree and without running it.

Comments, variable names and prose in strings never count.
"""

import ast
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

_MODULE_REFERENCE = re.compile(r"(\w+(?:\.\w+)*)(?::[\w.]+)?")
_IMPORT_FUNCTIONS = ("import_module", "__import__", "run_module")


class ImportedName(NamedTuple):
    name: str  # A dotted name, whose last parts may be attributes of the module.
    level: int = 0  # The number of leading dots in a relative import.


def parse_imports(source: str | bytes) -> Iterator[ImportedName]:
    """Yield each import at any depth of `source`, or nothing if `source` is not valid Python.

    A string literal counts if it is passed to one of `_IMPORT_FUNCTIONS`, or is a qualified name
    such as `shop.jobs.work` or `tasks:app`, which is how job queues name code.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (ImportedName(alias.name) for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                prefix = f"{module}." if module else ""
                yield from (ImportedName(prefix + alias.name, level) for alias in aliases)
                if level:  # A relative import also runs the package that it starts from.
                    yield ImportedName("__init__", level)
            case ast.Call(
                func=ast.Name(id=function) | ast.Attribute(attr=function),
                args=[ast.Constant(value=str(text)), *_],
            ) if function in _IMPORT_FUNCTIONS:
                if name := parse_module_reference(text.lstrip(".")):
                    yield ImportedName(name, len(text) - len(text.lstrip(".")))
            case ast.Constant(value=str(text)) if "." in text or ":" in text:
                if name := parse_module_reference(text):
                    yield ImportedName(name)


def parse_module_reference(text: str) -> str | None:
    """Return `a.b` for `a.b` or `a.b:c`, and None for any other form of `text`."""
    match = _MODULE_REFERENCE.fullmatch(text)
    return match[1] if match else None
