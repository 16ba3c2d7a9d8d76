"""The lease checks on literal histories.

The lease is 100 ms, so a claim at 0 expires at 100 and the pact is claimable again at 101.
"""

from types import SimpleNamespace

import pytest

from ninelives.harness.model.history import Event, Header, History, Operation, Outcome
from ninelives.harness.model.result import Inconclusive, NotExercised, NotRun
from ninelives.scenarios.lease import checks
from ninelives.scenarios.lease.coverage import find_gaps
from ninelives.scenarios.lease.history_index import get_seeded_pact_ids
from ninelives.scenarios.lease.summary import summarize_final_state

(PACT,) = get_seeded_pact_ids(1)
OK = Outcome.OK
REFUSED = Outcome.FAIL
UNKNOWN = Outcome.UNKNOWN


def build_history(*lines, state="settled", cell=None, setup_cell=(0, 1), faults=(), drained=True):
    """Each line is `worker name numbers...`, ending in ! if refused and in ? if unknown."""
    facts = {"lease_millis": 100, "seeded": 1}
    history = History(Header(faults=faults, workers=("a", "b", "c"), facts=facts))
    claim_instants = {}
    for time_ns, line in zip(range(10, 10**6, 10), lines, strict=False):
        outcome = {"!": REFUSED, "?": UNKNOWN}.get(line[-1], OK)
        worker, name, *arguments = line.rstrip("!?").split()
        numbers = [*map(int, arguments), None, None]
        args = {"pact": PACT, "claimed": claim_instants.get(worker)}
        result = None
        match name:
            case "kill" | "pause" | "server" | "server-up":
                history.events.append(Event(time_ns, name, worker))
                continue
            case "claim":
                claim_instants[worker] = numbers[0]
                args = {"now": numbers[0]}
                result = {"pact": PACT, "token": numbers[1]}
            case "enqueue":
                args = {"pacts": ["new"]}
            case "heartbeat":
                args["now"] = numbers[0]
            case "release":
                args["until"] = numbers[0]
            case "write":
                result = numbers[0]
        result = {OK: result, REFUSED: "refused", UNKNOWN: "connection lost"}[outcome]
        history.operations.append(
            Operation(worker, 0, name, args, outcome, result, time_ns, time_ns + 5)
        )
    if drained:
        history.operations.append(Operation("recover1", 0, "drained", None, OK, None, 10**6, 10**6))
    states = {PACT: state} if isinstance(state, str) else state
    cells = {"set-up": setup_cell, PACT: cell}
    history.final = {
        "pacts": states,
        "resource": {key: value for key, value in cells.items() if value},
    }
    return history


def run_checks(history):
    violations = []
    not_run = set()
    for check in checks.CHECKS:
        try:
            violations += check(SimpleNamespace(history=history))
        except NotRun:
            not_run.add(check.__name__)
        except NotExercised:
            pass
    return violations, not_run


CRASH = "- server; - server-up"

# name: (expected violation kinds, history lines, optional overrides of the final state)
CASES = {
    "a takeover just after expiry": ("", "a claim 0 1; b claim 101 2; b fulfill"),
    "a claim at expiry": ("early-claim", "a claim 0 1; b claim 100 2; b fulfill"),
    "an early claim without tokens": ("early-claim", "a claim 0; b claim 0; b fulfill"),
    "a claim by a slow clock under a live lease": (
        "early-claim",
        "a claim 500 1; b claim 0 2; b fulfill",
    ),
    "a claim under an extended lease": (
        "early-claim",
        "a claim 0 1; a heartbeat 50; b claim 150 2; b fulfill",
    ),
    "a claim after an extended lease": ("", "a claim 0 1; a heartbeat 50; b claim 151 2; b breach"),
    "a heartbeat that may have been lost": (
        "",
        "a claim 0 1; a heartbeat 50?; b claim 101 2; b fulfill",
    ),
    "an old heartbeat that may have come last": (
        "",
        "a claim 0 1; a heartbeat 10?; a heartbeat 90; b claim 111 2; b fulfill",
    ),
    "a claim before every possible expiry": (
        "early-claim",
        "a claim 0 1; a heartbeat 10?; a heartbeat 90; b claim 110 2; b fulfill",
    ),
    "a claim when a release ends": ("", "a claim 0 1; a release 20; b claim 20 2; b fulfill"),
    "a claim before a release ends": (
        "early-claim",
        "a claim 0 1; a release 500; b claim 499 2; b fulfill",
    ),
    "a release that may have happened": ("", "a claim 0 1; a release 20?; b claim 20 2; b fulfill"),
    "a release that may not have": ("", "a claim 0 1; a release 500?; b claim 101 2; b fulfill"),
    "a refused release": ("early-claim", "a claim 0 1; a release 20!; b claim 20 2; b fulfill"),
    "a gap in tokens": ("", "a claim 0 1; c claim 101?; b claim 202 3; b fulfill"),
    "replies recorded out of order": ("", "b claim 101 2; b fulfill; a claim 0 1; a fulfill!"),
    "a repeated token": ("token-reuse", "a claim 0 1; b claim 101 1; b fulfill"),
    "a falling token": ("token-reuse", "a claim 0 2; b claim 101 1; b fulfill"),
    "settling a lapsed lease that was not reclaimed": (
        "",
        "a claim 0 1; a heartbeat 101!; a fulfill",
    ),
    "a heartbeat at expiry": ("", "a claim 0 1; a heartbeat 100; a fulfill"),
    "a heartbeat past expiry": ("revived-lease", "a claim 0 1; a heartbeat 101; a fulfill"),
    "a lease that may have been extended": (
        "",
        "a claim 0 1; a heartbeat 90?; a heartbeat 190; a fulfill",
    ),
    "a settlement by a replaced holder": (
        "stale-settlement",
        "a claim 0 1; b claim 101 2; a fulfill; b fulfill!",
    ),
    "both holders settle": (
        "double-settlement stale-settlement",
        "a claim 0 1; b claim 101 2; b breach; a fulfill",
    ),
    "a settled pact is claimed again": (
        "double-settlement",
        "a claim 0 1; a fulfill; b claim 101 2",
    ),
    "redelivery after an unknown settlement": (
        "",
        "a claim 0 1; a fulfill?; b claim 101 2; b fulfill",
    ),
    "an old token writes before the new one does": (
        "",
        "a claim 0 1; b claim 101 2; a write 1; b write 2; b fulfill",
        {"cell": [2, 2]},
    ),
    "an old token is refused": (
        "",
        "a claim 0 1; b claim 101 2; b write 1; a write!; b fulfill",
        {"cell": [2, 1]},
    ),
    "the old token's reply is recorded late": (
        "",
        "a claim 0 1; b claim 101 2; b write 2; a write 1; b fulfill",
        {"cell": [2, 2]},
    ),
    "an old token is accepted": (
        "stale-write",
        "a claim 0 1; b claim 101 2; b write 1; a write 2; b fulfill",
        {"cell": [1, 2]},
    ),
    "a write that may have been lost": ("", f"a claim 0 1; a write?; {CRASH}; a fulfill"),
    "a lost write": ("lost-acknowledgement", f"a claim 0 1; a write 1; {CRASH}; a fulfill"),
    "a lost write that another overwrites": (
        "lost-acknowledgement",
        f"a claim 0 1; a write 1; {CRASH}; b claim 101 2; b write 1; b fulfill",
        {"cell": [2, 1]},
    ),
    "a claim lost in a crash": (
        "early-claim lost-acknowledgement token-reuse",
        f"a claim 0 1; {CRASH}; b claim 1 1; b fulfill",
    ),
    "a settlement lost in a crash": (
        "double-settlement lost-acknowledgement",
        f"a claim 0; a fulfill; {CRASH}; b claim 101; b fulfill",
    ),
    "a crash that empties the store": (
        "lost-acknowledgement lost-pact",
        f"a claim 0; {CRASH}",
        {"state": {}, "setup_cell": None},
    ),
    "a crash before the conflict": (
        "early-claim",
        f"{CRASH}; a claim 0 1; b claim 1 2; b fulfill",
    ),
    "an unknown settlement that took effect": ("", "a claim 0 1; a fulfill?", {"state": {}}),
    "settled without a settlement": ("lost-pact", "a claim 0 1; a fulfill!"),
    "gone from the dump": ("lost-pact", "a claim 0?", {"state": {}}),
    "never offered again, with no dump": ("lost-pact", "a claim 0", {"state": None}),
    "an acknowledged enqueue is lost": ("lost-pact", "a enqueue; a claim 0 1; a fulfill"),
    "an unknown enqueue never happens": ("", "a enqueue?; a claim 0 1; a fulfill"),
    "an unknown enqueue happens after recovery": (
        "",
        "a enqueue?; a claim 0 1; a fulfill",
        {"state": {PACT: "settled", "new": "available"}},
    ),
    "still held after recovery": ("unfinished", "a claim 0 1; a fulfill?", {"state": "held"}),
}


@pytest.mark.parametrize("name", CASES)
def test_checks_report_exactly_the_expected_kinds(name):
    kinds, lines, *final_state = CASES[name]
    violations, _ = run_checks(build_history(*lines.split("; "), **dict(*final_state)))
    assert sorted({violation.kind for violation in violations}) == kinds.split()
    assert all(violation.witness for violation in violations)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case[0]])
def test_clock_skew_between_workers_causes_no_violation(name):
    _, lines, *final_state = CASES[name]
    for shift_ns in (-1000, 1000):
        history = build_history(*lines.split("; "), **dict(*final_state))
        for operation in history.operations:
            if operation.worker == "a":
                operation.start_ns += shift_ns
                operation.end_ns += shift_ns
        history.operations.sort(key=lambda operation: operation.start_ns)
        assert run_checks(history)[0] == []


@pytest.mark.parametrize("name", CASES)
def test_early_check_detects_only_safety_violations(name):
    kinds, lines, *final_state = CASES[name]
    history = build_history(*lines.split("; "), **dict(*final_state))
    needs_final_state = set(kinds.split()) <= {"lost-acknowledgement", "lost-pact", "unfinished"}
    assert checks.has_safety_violation(history) != needs_final_state
    for start in range(len(history.operations)) if needs_final_state else ():
        assert not checks.has_safety_violation(History(history.header, history.operations[start:]))


def test_witness_lists_operations_and_faults_by_time():
    lines = "a claim 0 1; a pause; b claim 101 2; b write 1; a write 2; b fulfill"
    (violation,), _ = run_checks(build_history(*lines.split("; "), cell=[1, 2]))
    assert [f"{entry.worker} {entry.text}" for entry in violation.witness] == [
        "a claim at 0 with token 1",
        "a was paused",
        "b claim at 101 with token 2",
        "b write with token 2: version 1",
        "a write with token 1: version 2    <- should be refused",
        "b fulfill with token 2",
    ]


def test_optional_checks_are_not_run_without_tokens_or_dump():
    not_run = {"tokens_rise", "no_stale_write", "all_work_finishes"}
    assert run_checks(build_history("a claim 0", "a fulfill", state=None)) == ([], not_run)


@pytest.mark.parametrize(
    ("check", "exercising_lines", "other_lines"),
    [
        (checks.check_nothing_acknowledged_lost, f"a claim 0 1; {CRASH}", "a claim 0 1; a kill"),
        (checks.check_no_early_claim, "a claim 0 1; a release 5; b claim 5 2", "a claim 0 1"),
        (
            checks.check_no_stale_settlement,
            "a claim 0 1; b claim 101 2; a fulfill!",
            "a claim 0 1; b claim 101 2; b fulfill",
        ),
        (checks.check_none_settled_twice, "a claim 0 1; a fulfill", "a claim 0 1; a fulfill?"),
        (
            checks.check_no_revived_lease,
            "a claim 0 1; a heartbeat 101!",
            "a claim 0 1; a heartbeat 100",
        ),
        (checks.check_tokens_increase, "a claim 0 1; b claim 101 2", "a claim 0 1; b claim 101?"),
        (
            checks.check_no_stale_write,
            "a claim 0 1; b claim 101 2; b write 1; a write!",
            "a claim 0 1; b claim 101 2; a write 1; b write 2",
        ),
    ],
)
def test_check_is_not_exercised_unless_history_could_fail_it(check, exercising_lines, other_lines):
    assert check(SimpleNamespace(history=build_history(*exercising_lines.split("; ")))) == []
    with pytest.raises(NotExercised):
        check(SimpleNamespace(history=build_history(*other_lines.split("; "))))


def test_liveness_check_is_inconclusive_before_recovery_ends():
    with pytest.raises(Inconclusive):
        run_checks(build_history("a claim 0 1", state="held", drained=False))


ALL_OPERATIONS = ["c claim 900 8", "c heartbeat 900", "c release 901", "c fulfill", "c breach"]


@pytest.mark.parametrize(
    ("fault", "covering_lines", "other_lines"),
    [
        ("kill", "a claim 0 1; a kill", "a claim 0 1; a release 5; a kill"),
        ("pause", "a claim 0 1; a pause; a fulfill!", "a claim 0 1; a pause; a heartbeat 200!"),
        ("pause", "a claim 0 1; a pause; a write!", "a pause; a claim 0 1; a write!"),
        ("server", f"a claim 0 1; {CRASH}", f"{CRASH}; a claim 0 1"),
    ],
)
def test_fault_without_effect_is_a_coverage_gap(fault, covering_lines, other_lines):
    for lines, gap_count in (covering_lines, 0), (other_lines, 1):
        history = build_history(*lines.split("; "), *ALL_OPERATIONS, faults=(fault,))
        assert len(list(find_gaps(history))) == gap_count


def test_operation_without_success_is_a_coverage_gap():
    history = build_history("a claim 0 1", "a heartbeat 1?", "a release 5", "a breach")
    heartbeat_gap, fulfill_gap = find_gaps(history)
    assert "heartbeat" in heartbeat_gap
    assert "connection lost" in heartbeat_gap
    assert "fulfill" in fulfill_gap


def test_summary_differs_between_correct_and_broken_final_state():
    lines = ["a claim 0 1", "b claim 101 2", "b write 1"]
    correct = summarize_final_state(build_history(*lines, "b fulfill", cell=[2, 1]))
    assert correct == {"pacts": ["settled"], "resource": ["newest token"]}
    broken = summarize_final_state(build_history(*lines, "a write 2", cell=[1, 2]))
    assert broken == {"pacts": ["lost"], "resource": ["older token"]}
