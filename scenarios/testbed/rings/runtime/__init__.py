"""The runtime ring: durable runs whose worker processes receive SIGKILL or SIGSTOP."""

from ninelives.scenarios.testbed.rings import Ring

ring = Ring(
    profile="runtime/0.2",
    roles=("event_source", "action_provider", "runtime", "runtime_store"),
    official_scenarios=(
        "runtime.application-execution",
        "runtime.competing-workers",
        "runtime.crash-recovery",
    ),
    private_store_scenarios=("ninelives.runtime.server-crash",),
)
