"""Registers the `append` scenario, which checks that Postgres is serializable and durable.

Each flaw is a weaker setting of the server.
"""

from ninelives.harness.model.scenario import Fault, Scenario
from ninelives.scenarios.catalog import BuildOptions, BuiltinScenario, Flaw
lazy from ninelives.scenarios.append.postgres import build_scenario

_STORES = ("postgres",)
_READ_COMMITTED = Flaw(
    "append-read-committed",
    "G-single-item",
    "Transactions run at READ COMMITTED, so each statement has its own snapshot",
    stores=_STORES,
)
_REPEATABLE_READ = Flaw(
    "append-repeatable-read",
    "G2-item",
    "Transactions run at REPEATABLE READ, which allows write skew",
    stores=_STORES,
)
_ASYNCHRONOUS_COMMIT = Flaw(
    "append-asynchronous-commit",
    "lost-append",
    "With synchronous_commit off, a server crash loses acknowledged commits",
    faults=[Fault.SERVER],
    stores=_STORES,
)
_ISOLATION_LEVELS = {
    _READ_COMMITTED.name: "READ COMMITTED",
    _REPEATABLE_READ.name: "REPEATABLE READ",
}


def _build(options: BuildOptions) -> Scenario:
    return build_scenario(
        _ISOLATION_LEVELS.get(options.flaw or "", "SERIALIZABLE"),
        worker_count=options.workers or 4,
        exploring=options.exploring,
        synchronous_commit=options.flaw != _ASYNCHRONOUS_COMMIT.name,
    )


SCENARIOS = [
    BuiltinScenario(
        name="append",
        build=_build,
        stores=_STORES,
        flaws=[_READ_COMMITTED, _REPEATABLE_READ, _ASYNCHRONOUS_COMMIT],
    )
]
