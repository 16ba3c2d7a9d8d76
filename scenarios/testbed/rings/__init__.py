"""Discovers the adapter's rings: one subpackage for each value of a scenario's `ring`.

A ring's `__init__` defines `ring` and imports no engine, because `describe` imports it. Its
`operations` module defines `OPERATIONS`, which maps each `operation` to a function of a
`RunSession`.
"""

import importlib
import pkgutil
from typing import NamedTuple


class Ring(NamedTuple):
    profile: str
    roles: tuple[str, ...]
    official_scenarios: tuple[str, ...]
    """The official scenarios that the adapter declares. It declares all built-in scenarios."""
    private_store_scenarios: tuple[str, ...] = ()
    """Scenarios that kill the server, and so are not declared when `--store` is a URL."""


def load_rings() -> dict[str, Ring]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").ring for name in names}
