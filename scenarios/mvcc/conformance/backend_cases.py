"""The `backend-*` cases: what a backend stores, in which order, and what it rejects.

Each check's docstring is the rule that a failure reports.
"""

from ninelives.engines.mvcc import Change, Intent, Row, Version, Write, errors
from ninelives.engines.mvcc.records import MAX_KEY_BYTES, MAX_TS, MAX_TXN_ID
from ninelives.engines.mvcc.storage import END_KEY
from ninelives.harness.model.scenario import name_check
from ninelives.scenarios.mvcc.conformance.calls import take_snapshot
from ninelives.scenarios.mvcc.conformance.fixture import MvccFixture

# Both sides of each value at which text, doubles, or signed or unsigned words sort incorrectly.
_BOUNDARY_TIMESTAMPS = [
    0,
    9,
    10,
    255,
    256,
    *(2**bits + offset for bits in (53, 63, 64, 127) for offset in (-1, 0, 1)),
]
_TIMESTAMPS = [*_BOUNDARY_TIMESTAMPS, MAX_TS]
_KEYS = [b"", b"\0", b"\0\0", b"%", b"*", b"A", b"a", b"a\0", b"a:", b"a\xff", b"a\xff\xff", b"b"]
_KEYS += [b"\x7f", b"\x80", "é".encode(), b"\xff", b"\xff" * MAX_KEY_BYTES]


def _store_history(fixture: MvccFixture) -> list[Version]:
    """Store versions of one key out of order, between the versions of its neighbours."""
    history = [Version(b"k", ts, None if ts % 3 == 0 else b"%d" % ts) for ts in _TIMESTAMPS]
    for version in [*history[1::2], *history[::2][::-1]]:
        fixture.storage.put_committed_batch([version])
    fixture.storage.put_committed_batch([Version(key, 5, b"other") for key in (b"j", b"k\0")])
    return history


@name_check("history_order")
def check_history_order(fixture: MvccFixture) -> None:
    """Versions sort by timestamp over all 128 bits, and a second put replaces the first."""
    history = _store_history(fixture)
    fixture.expect_result(history, fixture.storage.get_committed_versions, b"k")
    for value in (b"again", None):
        fixture.storage.put_committed(b"k", 10, value)
        history[2] = Version(b"k", 10, value)
        fixture.expect_result(history, fixture.storage.get_committed_versions, b"k")


@name_check("point_lookups")
def check_point_lookups(fixture: MvccFixture) -> None:
    """At every boundary, a lookup returns the same version as a scan of the whole history."""
    history = _store_history(fixture)
    storage = fixture.storage
    fixture.expect_result(history[-1], storage.get_latest_committed, b"k")
    fixture.expect_result(MAX_TS, storage.get_latest_commit_ts, b"k")
    fixture.expect_result(None, storage.get_latest_commit_ts, b"absent")
    fixture.expect_result(None, storage.get_visible_committed, b"k\0", 4)
    for read_ts in sorted(
        {neighbour for ts in _BOUNDARY_TIMESTAMPS for neighbour in (abs(ts - 1), ts, ts + 1)}
    ):
        visible = [version for version in history if version.commit_ts <= read_ts][-1]
        fixture.expect_result(visible, storage.get_visible_committed, b"k", read_ts)
    rows = [Row(history[2]), Row(), Row(history[0]), Row(history[2])]
    fixture.expect_result(
        (MAX_TS, rows), storage.load, [(b"k", 10), (b"", 10), (b"k", 0), (b"k", 11)]
    )


@name_check("timestamp_paging")
def check_timestamp_paging(fixture: MvccFixture) -> None:
    """Timestamps are listed newest first, key after key, up to one limit for all."""
    _store_history(fixture)
    for index, ts in enumerate(_TIMESTAMPS):
        older = _TIMESTAMPS[:index][::-1][:3]
        fixture.expect_result(older, fixture.storage.get_committed_timestamps_before, b"k", ts, 3)
    probes = [(b"k\0", 5), (b"absent", 5), (b"k", 10), (b"j", 9)]
    expected = [(b"k\0", 5), (b"k", 10), (b"k", 9), (b"k", 0), (b"j", 5)]
    for limit in (1, 3, 4, 2**64):
        fixture.expect_result(expected[:limit], fixture.storage.timestamps, probes, limit)


@name_check("binary_data")
def check_binary_data(fixture: MvccFixture) -> None:
    """Any bytes are returned unchanged, and the empty value is not a tombstone."""
    for ts, value in enumerate((b"", None, b"\0", b"NULL", bytes(range(256)) * 300)):
        version = Version(b"", ts, value)
        intent = Intent(b"", MAX_TXN_ID, MAX_TS - ts, value, ts)
        fixture.storage.apply(Change(versions=[version], intents={b"": intent}))
        fixture.expect_equal(
            f"value {ts} is unchanged", fixture.storage.load_row(b"") == Row(version, intent), True
        )


@name_check("key_collation")
def check_key_collation(fixture: MvccFixture) -> None:
    """Keys sort as unsigned bytes, and each is listed once, with versions, an intent or both."""
    storage = fixture.storage
    storage.put_committed_batch([Version(key, ts, None) for key in _KEYS[::-2] for ts in (1, 2)])
    storage.put_intents_batch([Intent(key, 1, 2, b"v") for key in [*_KEYS[1::2], b"a"]])
    fixture.expect_result(_KEYS, storage.all_keys)
    for index, key in enumerate(_KEYS):
        fixture.expect_result(_KEYS[index : index + 3], storage.keys_from, key, 3)
        fixture.expect_result(_KEYS[:index], storage.keys, b"", key, 99, True)
    fixture.expect_result([b"b"], storage.keys_from, b"a\xff\xff\0", 1)
    fixture.expect_result(_KEYS[::2], storage.keys, b"", END_KEY, 2**64, False)


@name_check("prefix_scans")
def check_prefix_scans(fixture: MvccFixture) -> None:
    """A prefix scan lists the keys that have versions, tombstones too, and no others."""
    storage = fixture.storage
    storage.put_committed_batch([Version(key, 1, None) for key in _KEYS])
    storage.put_intent(b"a!", 1, 2, b"v")
    for prefix in _KEYS[1:]:
        matching_keys = [key for key in _KEYS if key.startswith(prefix)]
        fixture.expect_result(matching_keys, storage.keys_from_prefix, prefix, None, 99)
    fixture.expect_result([b"a:", b"a\xff"], storage.keys_from_prefix, b"a", b"a\1", 2)
    fixture.expect_result([], storage.keys_from_prefix, b"", None, 0)
    fixture.expect_error(errors.BackendError, storage.keys_from_prefix, b"a", b"b", 1)


@name_check("intent_identity")
def check_intent_identity(fixture: MvccFixture) -> None:
    """A key has one intent, which only its own transaction and `start_ts` remove."""
    storage = fixture.storage
    storage.put_intent(b"a", 9, 9, b"replaced")
    intents = [Intent(key, 2**63, 2**64, key) for key in (b"a", b"b", b"c")]
    storage.put_intents_batch(intents)
    fixture.expect_result(False, storage.remove_intent, b"a", 2**63 + 1, 2**64)
    fixture.expect_result(False, storage.remove_intent, b"a", 2**63, 2**64 + 1)
    fixture.expect_result(intents[0], storage.get_intent, b"a")
    fixture.expect_result(True, storage.remove_intent, b"a", 2**63, 2**64)
    storage.commit_intents_batch([Version(b"b", 2**65, b"b")], [b"b"], 2**63, 2**64)
    fixture.expect_result(Row(Version(b"b", 2**65, b"b")), storage.load_row, b"b")
    fixture.expect_result([b"b", b"c"], storage.all_keys)


@name_check("removal")
def check_removal(fixture: MvccFixture) -> None:
    """Exactly the named versions are removed, and a key without versions is not listed."""
    history = _store_history(fixture)
    storage = fixture.storage
    storage.remove_committed_version(b"k", 11)
    storage.remove_committed_version(b"k", history.pop().commit_ts)
    storage.remove_committed_version(b"k", history.pop(6).commit_ts)
    fixture.expect_result(history, storage.get_committed_versions, b"k")
    storage.collapse_tombstone(b"k", 2**127 + 1, _BOUNDARY_TIMESTAMPS[:-1])
    fixture.expect_result([b"j", b"k\0"], storage.all_keys)
    storage.put_committed(b"k", 10, None)
    fixture.expect_result([Version(b"k", 10, None)], storage.get_committed_versions, b"k")


@name_check("clock")
def check_clock(fixture: MvccFixture) -> None:
    """The clock is the greatest timestamp ever stored, and writes share the next one."""
    storage = fixture.storage
    fixture.expect_result((0, []), storage.load, [])
    for ts in (255, 2**53, 2**63 - 1, 2**64 - 1, 2**120 - 1):
        fixture.expect_result(ts, storage.apply, Change(versions=[Version(b"k", ts, b"")]))
        fixture.expect_result(ts, storage.apply, Change(removals=[(b"k", ts)]))
        fixture.expect_result(ts, storage.apply, Change(versions=[Version(b"k", 1, b"")]))
        fixture.expect_result(
            ts + 1, storage.apply, Change(writes=[Write(b"a", b"v"), Write(b"b", None)])
        )
        rows = [Row(Version(b"a", ts + 1, b"v")), Row(Version(b"b", ts + 1, None))]
        fixture.expect_result((ts + 1, rows), storage.load, [(b"a", MAX_TS), (b"b", MAX_TS)])


@name_check("all_or_nothing")
def check_all_or_nothing(fixture: MvccFixture) -> None:
    """A change whose condition fails, or that cannot be finished, has no effect at all."""
    storage = fixture.storage
    version = Version(b"k", 2**64, b"v")
    intent = Intent(b"k", 1, 2, b"v")
    storage.apply(Change(versions=[Version(b"k", 0, b"old"), version], intents={b"k": intent}))

    def create_change(row: Row, key: bytes = b"k", clock: int | None = None) -> Change:
        return Change(
            expected={b"absent": Row(), key: row},
            expected_clock=clock,
            removals=[(b"k", 0)],
            versions=[Version(b"a", 1, b"v")],
            writes=[Write(b"b", b"v")],
            intents={b"k": None, b"c": Intent(b"c", 1, 2, None)},
        )

    before = take_snapshot(storage)
    for stale in (
        create_change(Row()),
        create_change(Row(version)),
        create_change(Row(None, intent)),
        create_change(Row(Version(b"k", 0, b"old"), intent)),
        create_change(Row(Version(b"k", 2**64 + 1, b"v"), intent)),
        create_change(Row(version, Intent(b"k", 1, 2, b"another value"))),
        create_change(Row(Version(b"gone", 0, b"v")), key=b"gone"),
        create_change(Row(version, intent), clock=0),
    ):
        fixture.expect_result(None, storage.apply, stale)
        fixture.expect_equal("the store after a rejected change", take_snapshot(storage), before)
    fixture.expect_result(
        2**64 + 1, storage.apply, create_change(Row(version, intent), clock=2**64)
    )
    storage.put_committed_batch([Version(b"k", 0, b"back"), Version(b"k", MAX_TS, None)])
    before = take_snapshot(storage)
    fixture.expect_error(errors.BackendError, storage.apply, create_change(Row(), key=b"free"))
    fixture.expect_equal("the store after the clock overflowed", take_snapshot(storage), before)


@name_check("reopening")
def check_reopening(fixture: MvccFixture) -> None:
    """A second backend on the same store finds all that the first one wrote."""
    version = Version(b"k", 2**100, b"v")
    intent = Intent(b"k", 1, 2, None, 3)
    fixture.storage.apply(Change(versions=[version], intents={b"k": intent}))
    with fixture.open_second_backend() as core:
        fixture.expect_result((2**100, [Row(version, intent)]), core.storage.load, [(b"k", MAX_TS)])


CHECKS = (
    check_history_order,
    check_point_lookups,
    check_timestamp_paging,
    check_binary_data,
    check_key_collation,
    check_prefix_scans,
    check_intent_identity,
    check_removal,
    check_clock,
    check_all_or_nothing,
)
