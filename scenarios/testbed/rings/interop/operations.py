"""Maps each `operation` of the interop ring to its function."""

from ninelives.scenarios.testbed.rings.interop import actions, application, events

OPERATIONS = {
    "interop.action-ambiguous": actions.run_ambiguous_provider,
    "interop.action-explicit-provider": actions.run_explicit_provider,
    "interop.action-single-provider": actions.run_single_provider,
    "interop.application-event-multicast": application.run_event_multicast,
    "interop.application-provider-lifecycle": application.run_provider_lifecycle,
    "interop.authority-boundary": actions.run_authority_boundary,
    "interop.contract-digest-drift": events.run_digest_drift,
    "interop.event-multicast": events.run_multicast,
    "interop.event-repeat": events.run_repeated_publish,
    "interop.invalid-payload": events.run_invalid_payload,
    "interop.provider-disappearance": actions.run_provider_disappearance,
    "interop.request-replay": actions.run_request_replay,
    "interop.request-reuse": actions.run_request_reuse,
}
