"""The interop ring: publishes events and invokes actions through the bridge."""

from ninelives.scenarios.testbed.rings import Ring

ring = Ring(
    profile="event_action_interop/0.1",
    roles=("event_source", "event_consumer", "action_caller", "action_provider", "bridge"),
    official_scenarios=(
        "interop.action-ambiguous",
        "interop.action-explicit-provider",
        "interop.action-single-provider",
        "interop.application-event-multicast",
        "interop.application-provider-lifecycle",
        "interop.authority-boundary",
        "interop.contract-digest-drift",
        "interop.event-multicast",
        "interop.invalid-payload",
        "interop.provider-disappearance",
        "interop.request-replay",
    ),
)
