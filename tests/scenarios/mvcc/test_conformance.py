"""The built-in backends pass the suite, and each layer of it detects a defective backend."""

import json
from contextlib import closing, nullcontext

import psycopg
import pytest
from msgspec.structs import replace

from ninelives.engines.connections import OutcomeUnknown
from ninelives.engines.mvcc import Change, Row, Version
from ninelives.engines.mvcc.memory import MemoryBackend
from ninelives.engines.mvcc.records import MAX_TS
from ninelives.engines.mvcc.sqlite import SqliteBackend
from ninelives.harness.conformance.case import CaseStatus
from ninelives.harness.model.errors import BadInput
from ninelives.scenarios.mvcc.conformance.mvcc_suite import suite
from ninelives.scenarios.mvcc.flawed import KeeperCollected, TornBatch

CASES = {str(case): case for case in suite.cases}
STORES = ("memory", "sqlite", "redis", "postgres")

test_memory = suite.tests()


def run_on_every_store(cli, tmp_path, *arguments):
    """Assert that all stores write the same transcript, and return their pass counts."""
    pass_counts = []
    for store in STORES:
        process = cli("conformance", "mvcc", "--store", store, "--out", store, "--json", *arguments)
        assert process.returncode == 0, process.stdout + process.stderr
        pass_counts.append(json.loads(process.stdout)["stats"]["passed"])
    assert len({(tmp_path / store / "transcript.json").read_bytes() for store in STORES}) == 1
    return pass_counts


def test_every_store_passes_with_same_transcript(cli, tmp_path):
    assert run_on_every_store(cli, tmp_path) == [len(CASES) - 2, *[len(CASES)] * 3]
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(STORES)


def test_every_store_matches_upstream_vectors(cli, tmp_path, shared):
    vectors = shared / "vectors/mvcc.jsonl"
    pass_counts = run_on_every_store(cli, tmp_path, "--vectors", vectors, "--only", "vector-")
    assert pass_counts == [len(vectors.read_text().splitlines())] * 4


class ChangeRewriter(MemoryBackend):
    def apply(self, change):
        return super().apply(self.rewrite_change(change))


class DoubleTimestamps(ChangeRewriter):
    def rewrite_change(self, change):
        rounded = [
            replace(version, commit_ts=min(int(float(version.commit_ts)), MAX_TS))
            for version in change.versions
        ]
        return replace(change, versions=rounded)


class EmptyIsDeleted(ChangeRewriter):
    def rewrite_change(self, change):
        return replace(
            change,
            versions=[replace(version, value=version.value or None) for version in change.versions],
        )


class Unconditional(ChangeRewriter):
    def rewrite_change(self, change):
        return replace(change, expected={})


class KeepsIntents(ChangeRewriter):
    def rewrite_change(self, change):
        return replace(
            change, intents={key: intent for key, intent in change.intents.items() if intent}
        )


class RemovesNothing(ChangeRewriter):
    def rewrite_change(self, change):
        return replace(change, removals=())


class RemovesBeforeChecking(MemoryBackend):
    def apply(self, change):
        super().apply(Change(removals=change.removals))
        return super().apply(change)


class SignedKeys(MemoryBackend):
    def keys(self, *arguments):
        return sorted(super().keys(*arguments), key=lambda key: [byte ^ 0x80 for byte in key])


class AlwaysListsIntents(MemoryBackend):
    def keys(self, start, end, limit, with_intents):
        return super().keys(start, end, limit, True)


class LimitForEachKey(MemoryBackend):
    def timestamps(self, probes, limit):
        return [
            match for probe in probes for match in MemoryBackend.timestamps(self, [probe], limit)
        ]


class ReadsStrictlyBelow(MemoryBackend):
    def load(self, probes):
        return super().load([(key, ts - 1) for key, ts in probes])


class ClockFromRemainingVersions(MemoryBackend):
    def load(self, probes):
        clock = max((history.keys()[-1] for history in self._histories.values()), default=0)
        return clock, super().load(probes)[1]

    def apply(self, change):
        return None if super().apply(change) is None else self.load([])[0]


class ReturnsMalformedRows(MemoryBackend):
    def load(self, probes):
        return [Row(Version(b"", 0, None))]


class ChecksThenWrites(SqliteBackend):
    def apply(self, change):
        if super().apply(Change(expected=change.expected)) is None:
            return None
        return super().apply(replace(change, expected={}))


class Unlocked(MemoryBackend):
    def __init__(self):
        super().__init__()
        self._lock = nullcontext()


def run_case(case, factory, store=None):
    with closing(suite.create_target(factory, store)) as target:
        return suite.run_case(case, target)


@pytest.mark.parametrize(
    ("case", "factory"),
    [
        ("backend-history-order", DoubleTimestamps),
        ("backend-point-lookups", ReadsStrictlyBelow),
        ("backend-point-lookups", ReturnsMalformedRows),
        ("backend-timestamp-paging", LimitForEachKey),
        ("backend-binary-data", EmptyIsDeleted),
        ("backend-key-collation", SignedKeys),
        ("backend-prefix-scans", AlwaysListsIntents),
        ("backend-intent-identity", KeepsIntents),
        ("backend-removal", RemovesNothing),
        ("backend-clock", ClockFromRemainingVersions),
        ("backend-all-or-nothing", Unconditional),
        ("backend-all-or-nothing", RemovesBeforeChecking),
        ("core-snapshot-reads", EmptyIsDeleted),
        ("core-commit-checks", KeepsIntents),
        ("core-gc-budgets", RemovesNothing),
        ("core-tombstone-collapse", RemovesNothing),
        ("schedule-replay", DoubleTimestamps),
        ("schedule-properties", lambda: KeeperCollected(MemoryBackend())),
    ],
)
def test_defective_backend_fails_with_witness(case, factory):
    result = run_case(CASES[case], factory)
    assert result.status is CaseStatus.FAIL
    assert result.witness


@pytest.mark.parametrize(
    ("case", "factory"),
    [
        ("backend-binary-data-reopening", lambda url: MemoryBackend()),
        ("backend-all-or-nothing-racing-writers", ChecksThenWrites),
        ("backend-all-or-nothing-racing-writers", lambda url: TornBatch(SqliteBackend(url, "n"))),
    ],
)
def test_defect_in_shared_access_fails(case, factory):
    assert run_case(CASES[case], factory, "sqlite").status is CaseStatus.FAIL


def test_racing_writers_detects_race_between_python_lines():
    shared = Unlocked()
    case = CASES["backend-all-or-nothing-racing-writers"]
    assert run_case(case, lambda url: shared, "sqlite").status is CaseStatus.FAIL


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (OutcomeUnknown(), CaseStatus.INCONCLUSIVE),
        (ConnectionResetError(), CaseStatus.INCONCLUSIVE),
        (psycopg.OperationalError("the connection is lost"), CaseStatus.INCONCLUSIVE),
        (psycopg.errors.AdminShutdown(), CaseStatus.INCONCLUSIVE),
        (psycopg.errors.DeadlockDetected(), CaseStatus.FAIL),
        (KeyError(), CaseStatus.FAIL),
        (SystemExit(0), CaseStatus.FAIL),
    ],
    ids=repr,
)
def test_backend_exception_fails_unless_connection_is_lost(error, status):
    class Raising(MemoryBackend):
        def apply(self, change):
            raise error

    for case in ("backend-clock", "schedule-replay"):
        assert run_case(CASES[case], Raising).status is status


@pytest.mark.parametrize(
    ("factory", "expected_text"),
    [(dict, r"load\(\)"), (SqliteBackend, "--store"), (lambda: 1 / 0, "ZeroDivisionError")],
)
def test_invalid_factory_raises_bad_input(factory, expected_text):
    with pytest.raises(BadInput, match=expected_text):
        run_case(suite.cases[0], factory)


def write_vector_file(tmp_path, final=(), **step):
    write = {
        "op": "put_committed",
        "key": "6b",
        "commit_ts": 1,
        "value": "",
        "expect": {"ok": None},
    }
    read = {"op": "read", "key": "6b", "read_ts": 2**100, "expect": {"ok": ""}} | step
    state = {"versions": [{"key": "6b", "commit_ts": 1, "value": ""}, *final], "intents": []}
    path = tmp_path / "vectors.jsonl"
    path.write_text(json.dumps({"name": "one", "steps": [write, read], "final": state}))
    return path


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({}, CaseStatus.PASS),
        ({"expect": {"ok": None}}, CaseStatus.FAIL),
        ({"expect": {"error": "KeyLocked"}}, CaseStatus.FAIL),
        ({"final": [{"key": "", "commit_ts": 1, "value": None}]}, CaseStatus.FAIL),
    ],
)
def test_vector_passes_only_if_steps_and_final_state_match(tmp_path, changes, status):
    [case] = suite.load_vector_cases(write_vector_file(tmp_path, **changes))
    assert run_case(case, MemoryBackend).status is status


@pytest.mark.parametrize(
    ("step", "expected_text"),
    [
        ({"op": "__init__"}, "'__init__'"),
        ({"op": []}, "step 1"),
        ({"key": "xyz"}, "key .*hex"),
        ({"key": None}, "key .*hex"),
        ({"read_ts": 2**128}, "128 bits"),
        ({"surplus": 1}, "surplus"),
        ({"expect": {}}, "`expect`"),
    ],
)
def test_malformed_vector_raises_bad_input_with_line(tmp_path, step, expected_text):
    with pytest.raises(BadInput, match=f"line 1.*{expected_text}"):
        suite.load_vector_cases(write_vector_file(tmp_path, **step))
