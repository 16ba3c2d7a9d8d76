"""The names of the failpoints between the runtime's commits. Stored schedules contain them."""

ADMITTED = "after_event_admission"
CLAIMED = "after_claim_before_attempt_commit"
PREPARED = "after_attempt_commit_before_dispatch"
DISPATCHED = "after_provider_effect_before_result_commit"
COMMITTED = "after_result_commit"
