"""Discovers the built-in scenarios: each `scenarios/NAME/builtin.py` lists its own in `SCENARIOS`.

`ninelives flaws` imports every `builtin.py`, so such a module must not import its engine until
`build` is called.
"""

import importlib
import importlib.util
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ninelives import scenarios
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.formatting import format_suggestion
from ninelives.harness.model.scenario import Scenario

# The kinds for which the built-in engines have a backend. A new service is not added here.
STORES = ("sqlite", "redis", "postgres")


@dataclass(frozen=True)
class Flaw:
    """A deliberately broken variant of an engine."""

    name: str
    violation: str  # The violation kind that detects it.
    summary: str
    faults: Sequence[str] = ()  # The faults that it requires, which `--flaw` enables.
    stores: Sequence[str] = STORES


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """The command-line options that configure a built-in scenario."""

    store: str  # The store's kind, even if `--store` was a URL.
    exploring: bool = False  # An exploration requires a small workload that terminates.
    workers: int | None = None
    flaw: str | None = None
    factory: str | None = None
    python: str | None = None
    app: str | None = None
    project: str | None = None
    workload: str | None = None


@dataclass(frozen=True, kw_only=True)
class BuiltinScenario:
    name: str
    build: Callable[[BuildOptions], Scenario]
    stores: Sequence[str] = STORES  # The first is the default.
    flaws: Sequence[Flaw] = ()
    extra_options: Sequence[str] = ()  # Which of the options after `flaw` that `build` accepts.


def iter_builtin_scenarios() -> Iterator[BuiltinScenario]:
    for module in pkgutil.iter_modules(scenarios.__path__):
        if module.ispkg:
            yield from _import_scenarios(module.name)


def find_builtin_scenario(name: str) -> BuiltinScenario:
    """Return the scenario called `name`, or raise `BadInput`."""
    # The package of the same name is searched first, which usually avoids importing the others.
    for candidates in (_import_scenarios(name), iter_builtin_scenarios()):
        for builtin in candidates:
            if builtin.name == name:
                return builtin
    names = [builtin.name for builtin in iter_builtin_scenarios()]
    hint = format_suggestion(name, names) or f"; use FILE.py:NAME or one of {', '.join(names)}"
    raise BadInput(f"there is no scenario {name!r}{hint}")


def _import_scenarios(package_name: str) -> list[BuiltinScenario]:
    """Return the package's `SCENARIOS`, or [] if the package or its `builtin.py` is missing."""
    package = f"{scenarios.__name__}.{package_name}"
    spec = importlib.util.find_spec(package) if package_name.isidentifier() else None
    if spec and spec.submodule_search_locations and importlib.util.find_spec(f"{package}.builtin"):
        return list(importlib.import_module(f"{package}.builtin").SCENARIOS)
    return []
