"""Registers the `runtime` scenario and its flaws, which `flawed` implements."""

from ninelives.harness.model.scenario import Fault, Scenario
from ninelives.scenarios.catalog import BuildOptions, BuiltinScenario, Flaw
lazy from ninelives.scenarios.runtime.scenario import build_scenario

FLAWS = (
    Flaw(
        "new-invocation-id",
        "changed-ids",
        "recovery resends an attempt under a new invocation id",
        [Fault.KILL],
    ),
    Flaw(
        "dispatch-before-store",
        "duplicate-effect",
        "an attempt is sent first, and stored only with its result",
        [Fault.KILL],
    ),
    Flaw(
        "unfenced-result",
        "stale-write",
        "a result is committed without a check of the lease's token",
        [Fault.PAUSE],
    ),
    Flaw(
        "resend-non-idempotent",
        "duplicate-effect",
        "recovery resends to a provider that is not idempotent",
        [Fault.KILL],
    ),
    Flaw(
        "non-atomic-admission",
        "missing-run",
        "an event is stored, then its runs in a second transaction",
        [Fault.KILL],
    ),
    Flaw("redelivery-adds-run", "duplicate-run", "each delivery of an event starts a run"),
    Flaw(
        "assumed-success",
        "missing-effect",
        "recovery treats a stored attempt as one that succeeded",
        [Fault.KILL],
    ),
    Flaw(
        "never-resend",
        "wrong-ending",
        "recovery does not resend even to an idempotent provider",
        [Fault.KILL],
    ),
    Flaw("endless-lease", "unfinished", "a run's lease never lapses", [Fault.KILL]),
    Flaw(
        "volatile-runtime-store",
        "lost-acknowledgement",
        "Redis runs without its append-only file",
        [Fault.SERVER],
        ["redis"],
    ),
)


def _build(options: BuildOptions) -> Scenario:
    # A reference to `build_scenario` in SCENARIOS would trigger the lazy import of the engine.
    return build_scenario(options)


SCENARIOS = [BuiltinScenario(name="runtime", build=_build, flaws=FLAWS)]
