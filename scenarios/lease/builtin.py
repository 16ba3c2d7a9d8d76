"""Registers the `lease` scenario and its flaws, which `flawed` implements."""

from ninelives.harness.model.scenario import Fault, Scenario
from ninelives.scenarios.catalog import BuildOptions, BuiltinScenario, Flaw
lazy from ninelives.scenarios.lease.scenario import build_scenario

FLAWS = (
    Flaw("non-atomic-claim", "early-claim", "a claim reads a pact, then takes it in a second step"),
    Flaw(
        "unchecked-settlement",
        "stale-settlement",
        "fulfill does not check the retainer",
        [Fault.PAUSE],
    ),
    Flaw("reused-token", "token-reuse", "each worker counts tokens in its own memory"),
    Flaw(
        "revived-lease",
        "revived-lease",
        "a heartbeat extends a lease that has lapsed",
        [Fault.PAUSE],
    ),
    Flaw("unfenced-resource", "stale-write", "the resource ignores tokens", [Fault.PAUSE]),
    Flaw(
        "pop-then-record",
        "lost-pact",
        "a claim removes the pact, then records its holder",
        [Fault.KILL],
    ),
    Flaw(
        "claim-then-expire",
        "unfinished",
        "a claim takes the pact, then sets its expiry",
        [Fault.KILL],
    ),
    Flaw("forgotten-breach", "double-settlement", "breach reports success and stores nothing"),
    Flaw(
        "redis-without-aof",
        "lost-acknowledgement",
        "Redis runs without its append-only file",
        [Fault.SERVER],
        ["redis"],
    ),
    Flaw(
        "postgres-async-commit",
        "lost-acknowledgement",
        "workers commit to Postgres with synchronous_commit=off",
        [Fault.SERVER],
        ["postgres"],
    ),
    Flaw(
        "unreplicated-token",
        "token-reuse",
        "a claim returns its token before the replica has it",
        [Fault.FAILOVER],
        ["redis", "postgres"],
    ),
    Flaw(
        "settled-on-shutdown",
        "lost-pact",
        "after SIGTERM, close() settles the pact that is still in progress",
        [Fault.TERM],
    ),
    Flaw(
        "abandoned-settlement",
        "double-settlement",
        "a settlement reports success after four refused connections",
        [Fault.SERVER],
        ["redis", "postgres"],
    ),
    Flaw(
        "assumed-delivery",
        "double-settlement",
        "a settlement that was sent and then timed out reports success",
        [Fault.PARTITION],
        ["redis"],
    ),
    Flaw(
        "ignored-error-reply",
        "double-settlement",
        "a settlement takes an error reply for success",
        [Fault.ERROR_REPLY],
        ["redis", "postgres"],
    ),
)


def _build(options: BuildOptions) -> Scenario:
    # A reference to `build_scenario` in SCENARIOS would trigger the lazy import of the engine.
    return build_scenario(options)


SCENARIOS = [BuiltinScenario(name="lease", build=_build, flaws=FLAWS, extra_options=["factory"])]
