"""Compares the isolation checker with a brute-force search, on histories from a faulty store."""

from itertools import pairwise, permutations

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Struct

from ninelives.harness.checking.models import check_model

KEYS = range(3)


class Transaction(Struct, eq=False):
    steps: list
    outcome: str
    start: int = 0
    end: int = 0

    def get_appends(self, key):
        return [
            element
            for step_type, step_key, element in self.steps
            if step_type == "append" and step_key == key
        ]

    def get_reads(self):
        return [
            (step_key, element)
            for step_type, step_key, element in self.steps
            if step_type == "r" and self.outcome == "ok"
        ]


def generate_history(random, has_final_read):
    """Each key gets an order of appends. Reads see a prefix of it, mostly a plausible one."""
    elements = iter(range(100))
    txns = [
        Transaction(
            [
                ["append", key, next(elements)] if random.random() < 0.5 else ["r", key, None]
                for key in random.choices(KEYS, k=random.randint(1, 3))
            ],
            random.choice(["ok"] * 6 + ["fail", "info"]),
        )
        for _ in range(random.randint(2, 4))
    ]
    applied = [
        candidate
        for candidate in txns
        if random.random() < {"ok": 1, "info": 0.6, "fail": 0.1}[candidate.outcome]
    ]
    orders = {
        key: [element for candidate in applied for element in candidate.get_appends(key)]
        for key in KEYS
    }
    if random.random() < 0.15:
        random.shuffle(orders[random.choice(KEYS)])
    for index, txn in enumerate(txns):
        visible = [
            candidate for candidate in txns[: random.randint(0, index)] if candidate in applied
        ]
        view = {
            key: [element for candidate in visible for element in candidate.get_appends(key)]
            for key in KEYS
        }
        for step in txn.steps:
            step_type, key, element = step
            if step_type == "append":
                view[key] = [*view[key], element]
            elif random.random() < 0.8:
                step[2] = view[key]
            else:
                step[2] = orders[key][: random.randint(0, len(orders[key]))]
    event_txns = random.sample(txns * 2, 2 * len(txns))
    if has_final_read:
        txns.append(Transaction([["r", key, orders[key]] for key in KEYS], "ok"))
        event_txns += [txns[-1]] * 2
    events = []
    for position, txn in enumerate(event_txns):
        is_invocation = txn not in event_txns[:position]
        setattr(txn, "start" if is_invocation else "end", position)
        kind = "invoke" if is_invocation else txn.outcome
        events.append({"process": txns.index(txn), "type": kind, "value": txn.steps})
    return txns, events


def iter_serial_orders(txns):
    """Every order of the acknowledged transactions with any of the unknown ones."""
    candidates = [candidate for candidate in txns if candidate.outcome != "fail"]
    acknowledged = {candidate for candidate in txns if candidate.outcome == "ok"}
    for size in range(len(acknowledged), len(candidates) + 1):
        yield from (order for order in permutations(candidates, size) if acknowledged <= set(order))


def get_state_after(txns, key):
    return [element for txn in txns for element in txn.get_appends(key)]


def is_consistent_with_snapshot(snapshot, txn):
    view = {key: get_state_after(snapshot, key) for key in KEYS}
    for step_type, key, value in txn.steps:
        if step_type == "append":
            view[key].append(value)
        elif txn.outcome == "ok" and value != view[key]:
            return False
    return True


def is_serializable(order):
    return all(is_consistent_with_snapshot(order[:index], txn) for index, txn in enumerate(order))


def is_strict_serializable(order):
    pairs = ((early, late) for index, late in enumerate(order) for early in order[:index])
    violates_real_time = any(
        late.outcome == "ok" and late.end < early.start for early, late in pairs
    )
    return not violates_real_time and is_serializable(order)


def is_snapshot_isolated(order):
    def has_write_conflict(first, second):
        return any(first.get_appends(key) and second.get_appends(key) for key in KEYS)

    return all(
        any(
            is_consistent_with_snapshot(order[:begin], txn)
            and not any(has_write_conflict(txn, candidate) for candidate in order[begin:index])
            for begin in range(index + 1)
        )
        for index, txn in enumerate(order)
    )


def is_read_committed(order):
    """Each read shows some earlier committed state, or the latest with own appends so far."""
    for index, txn in enumerate(order):
        own_appends = {key: [] for key in KEYS}
        for step_type, key, value in txn.steps:
            if step_type == "append":
                own_appends[key].append(value)
            elif txn.outcome == "ok":
                views = [get_state_after(order[:begin], key) for begin in range(index + 1)]
                views += [
                    views[-1] + own_appends[key][:size] for size in range(len(own_appends[key]) + 1)
                ]
                if value not in views:
                    return False
    return True


DEFINITIONS = {
    "read-committed": is_read_committed,
    "snapshot-isolation": is_snapshot_isolated,
    "serializable": is_serializable,
    "strict-serializable": is_strict_serializable,
}


def has_relation(relation, first, second, txns):
    if relation == "realtime":
        return first.outcome == "ok" and first.end < second.start
    if relation == "wr":
        return any(read and read[-1] in first.get_appends(key) for key, read in second.get_reads())
    if relation == "rw":
        return any(
            element not in read
            for key, read in first.get_reads()
            for element in second.get_appends(key)
        )
    return any(
        old in read and new not in read[: read.index(old)]
        for txn in txns
        for key, read in txn.get_reads()
        for old in first.get_appends(key)
        for new in second.get_appends(key)
    )


def classify_cycle(relations):
    has_adjacent_rw = ("rw", "rw") in pairwise([*relations, relations[0]])
    match relations.count("rw"):
        case 0:
            name = "G1c" if "wr" in relations else "G0"
        case 1:
            name = "G-single-item"
        case _:
            name = "G2-item" if has_adjacent_rw else "G-nonadjacent-item"
    return f"{name}-realtime" if "realtime" in relations else name


def verify_witness(violation, txns):
    txns_by_name = {f"T{txn.start}": txn for txn in txns}
    witness_txns = [
        txns_by_name[entry.text.split()[0]] for entry in violation.witness if entry.worker
    ]
    if cycle := violation.cycle:
        sources = [edge.source for edge in cycle]
        assert len(set(sources)) == len(sources) > 1
        assert [edge.target for edge in cycle] == sources[1:] + sources[:1]
        assert all(
            has_relation(edge.kind, txns_by_name[edge.source], txns_by_name[edge.target], txns)
            for edge in cycle
        )
        assert all(txn.outcome != "fail" for txn in witness_txns)
        assert violation.kind == classify_cycle([edge.kind for edge in cycle])
    else:
        # The witness's transactions are impossible even if all the others only appended.
        reduced = [
            txn if txn in witness_txns or txn.outcome == "fail" else Transaction(txn.steps, "info")
            for txn in txns
        ]
        assert not any(map(is_snapshot_isolated, iter_serial_orders(reduced)))


def compare_with_brute_force(random, has_final_read):
    txns, events = generate_history(random, has_final_read)
    for level, definition in DEFINITIONS.items():
        result = check_model(events, level)
        is_legal = any(map(definition, iter_serial_orders(txns)))
        if result.violations:
            assert not is_legal, level
        # Appends that nobody read have no known order, and only snapshot isolation depends on it.
        elif has_final_read or level != "snapshot-isolation":
            assert is_legal, level
        for violation in result.violations:
            verify_witness(violation, txns)


@settings(max_examples=800, deadline=None)
@given(st.randoms(use_true_random=True), st.booleans())
def test_verdicts_and_witnesses_agree_with_brute_force(random, has_final_read):
    compare_with_brute_force(random, has_final_read)
