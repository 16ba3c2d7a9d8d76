"""Histories that stay on disk. The limits are lowered, so that small inputs take that path."""

import pickle
import time
import tracemalloc
from itertools import count

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ninelives
from ninelives.harness.checking.loading import open_history
from ninelives.harness.model import record_sequence
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.history import Event, Header, History, Operation, Outcome
from ninelives.harness.model.record_sequence import RecordSequence
from ninelives.harness.model.result import Violation, build_result, to_trace_entry
from ninelives.harness.output.html.page import render_run_page
from ninelives.harness.storage import history_files, journal_merge
from ninelives.harness.storage.history_files import read_history, write_history
from ninelives.harness.storage.journal_merge import read_operations
from ninelives.harness.storage.run_files import has_new_data
from ninelives.harness.stress.segments import SegmentWriter
from ninelives.workers.journal import Journal

HEADER = Header(workers=("w1",))


def create_history(operation_count):
    outcomes = [Outcome.OK, Outcome.OK, Outcome.FAIL, Outcome.UNKNOWN, Outcome.OK]
    operations = [
        Operation(
            "w1",
            1,
            "put",
            {"n": index},
            outcomes[index % 5],
            None,
            1000 * index + 1,
            1000 * index + 5,
        )
        for index in range(operation_count)
    ]
    events = [Event(1000 * index, "kill", "w1", 1) for index in range(0, operation_count, 100)]
    return History(HEADER, operations, events, {"done": True})


@pytest.fixture(scope="module", autouse=True)
def low_limits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history_files, "MAX_IN_MEMORY_FILE_BYTES", 1000)
        patch.setattr(journal_merge, "MAX_IN_MEMORY_OPERATIONS", 100)
        patch.setattr(history_files, "BLOCK_BYTES", 2000)
        patch.setattr(record_sequence, "MAX_LIST_SLICE_LENGTH", 50)
        yield


@pytest.fixture(scope="module")
def operations(tmp_path_factory):
    """The same operations on disk and in a list."""
    directory = tmp_path_factory.mktemp("history")
    expected = create_history(300)
    write_history(expected, directory)
    actual = read_history(directory).operations
    assert isinstance(actual, RecordSequence)
    return actual, expected.operations


def test_operations_on_disk_behave_as_list(operations):
    actual, expected = operations
    assert actual
    assert len(actual) == 300
    assert list(actual) == list(actual) == expected
    assert [actual[index] for index in range(-300, 300)] == expected + expected
    assert list(reversed(actual)) == expected[::-1]
    assert actual + expected[:1] == expected + expected[:1]
    assert expected[:1] + actual == expected[:1] + expected
    assert pickle.loads(pickle.dumps(actual)) == expected
    with pytest.raises(IndexError):
        actual[300]


@given(st.slices(300), st.slices(300))
def test_slice_of_slice_equals_that_of_list(operations, first, second):
    actual, expected = operations
    assert list(actual[first][second]) == expected[first][second]


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("operation_count", [1, 300])
def test_any_line_end_is_read_and_counted(tmp_path, line_end, operation_count):
    expected = create_history(operation_count)
    write_history(expected, tmp_path)
    path = tmp_path / "history.jsonl"
    lines = path.read_bytes().splitlines()
    path.write_bytes(line_end.join(lines) + line_end)
    assert read_history(path) == open_history(path) == expected
    path.write_bytes(line_end.join([*lines[:-1], b"{", lines[-1]]))
    with pytest.raises(BadInput, match=f"line {len(lines)}:"):
        read_history(path)


@pytest.mark.parametrize("size", [1 << 30, 1 << 40])
@pytest.mark.parametrize("prefix", [b"", b"[1, 2", msgspec.json.encode(HEADER) + b"\n"])
@pytest.mark.parametrize("read", [read_history, open_history])
def test_huge_file_that_is_no_history_is_refused_unread(tmp_path, read, prefix, size):
    path = tmp_path / "sparse"
    with path.open("wb") as file:
        file.write(prefix)
        file.truncate(size)

    def expect_refusal():
        with pytest.raises(BadInput):
            read(path)

    assert measure_peak_bytes(expect_refusal) < 20 << 20


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_iteration_memory_is_fraction_of_file_size(tmp_path):
    write_history(create_history(20_000), tmp_path)
    peak_bytes = measure_peak_bytes(lambda: sum(1 for _ in read_history(tmp_path).operations))
    assert peak_bytes < (tmp_path / "history.jsonl").stat().st_size / 4


def test_report_of_history_on_disk_equals_that_in_memory(tmp_path):
    history = create_history(25_000)
    write_history(history, tmp_path)
    result = build_result(
        [Violation("lost", "lost", [to_trace_entry(history.operations[12_345], "put")])]
    )
    assert render_run_page(result, read_history(tmp_path)) == render_run_page(result, history)


def test_report_samples_events_on_disk_and_counts_them_all(tmp_path):
    history = create_history(300)
    history.events = [Event(10 * index, "kill", "w1", 1) for index in range(30_000)]
    write_history(history, tmp_path)
    page = render_run_page(build_result([]), read_history(tmp_path)).decode()
    assert "of 30,000 events are drawn" in page
    assert "<td>kill</td><td>30,000</td>" in page


def test_merge_on_disk_equals_merge_in_memory(tmp_path, monkeypatch):
    for worker_index in range(3):
        journal = Journal(tmp_path / "journals" / f"w{worker_index}.1.99")
        journal.append((1, 0, "outer", None))
        for number in range(2, 2000):
            journal.append((number, number * 7 % 1000, "put", {"n": number}))
            if number % 10:
                journal.append((-number, 2000, "ok", number))
        journal.append((-1, 3000, "fail", "late"))
        journal.close()
    on_disk = read_operations(tmp_path)
    monkeypatch.setattr(journal_merge, "MAX_IN_MEMORY_OPERATIONS", 10_000)
    in_memory = read_operations(tmp_path)
    assert (type(on_disk), type(in_memory)) == (RecordSequence, list)
    assert list(on_disk) == in_memory


def test_lazy_sequence_loads_once_at_first_access():
    def load():
        calls.append(None)
        return [1, 2, 3]

    calls = []
    sequence = record_sequence.LazySequence(load)
    assert not calls
    assert (len(sequence), list(sequence), sequence[-1], len(calls)) == (3, [1, 2, 3], 3, 1)


class SegmentedRun:
    """Records as a run does, on a clock that continues across segments."""

    def __init__(self, directory):
        self.directory = directory
        self.writer = SegmentWriter(directory)
        self.operations = []
        self._incarnations = count(1)

    def record_segment(self):
        self.writer.clear_journals(HEADER)
        incarnation = next(self._incarnations)
        orchestrator = Journal(self.directory / "journals" / "orchestrator")
        orchestrator.append(HEADER)
        orchestrator.append(Event(time.monotonic_ns(), "start", "w1", incarnation))
        journal = Journal(self.directory / "journals" / f"w1.{incarnation}.99")
        for number in range(1, 31):
            operation = Operation("w1", incarnation, "put", number, start_ns=time.monotonic_ns())
            journal.append((number, operation.start_ns, "put", number))
            self.operations.append(operation)
        segment = self.writer.read_last_segment()
        segment.final = incarnation
        segment.complete = True
        return segment

    def assert_nothing_lost(self):
        assert has_new_data(self.directory)
        assert list(read_history(self.directory).operations) == self.operations


def test_kill_at_any_step_of_segment_change_loses_and_repeats_nothing(tmp_path):
    run = SegmentedRun(tmp_path)
    path = tmp_path / "journals" / "segments"
    for _ in range(3):
        segment = run.record_segment()
        run.assert_nothing_lost()
        previous_size = path.stat().st_size if path.exists() else 0
        run.writer.append_segment(segment, origin_ns=0)
        content = path.read_bytes()
        for size in (*range(previous_size, len(content), 97), len(content) - 1, len(content)):
            path.write_bytes(content[:size])
            run.assert_nothing_lost()
    run.writer.clear_journals(HEADER)
    run.assert_nothing_lost()
    run.writer.write_history(run.record_segment())
    run.assert_nothing_lost()
    history = read_history(tmp_path)
    segments = [history.get_segment(index) for index in range(history.segment_count)]
    assert [
        (len(segment.operations), len(segment.events), segment.final) for segment in segments
    ] == [(30, 1, incarnation) for incarnation in (1, 2, 3, 4)]
    assert not path.parent.exists()
    with pytest.raises(BadInput, match="4 segments"):
        ninelives.check(tmp_path, "cas-register")


def test_user_check_gets_operations_on_disk_in_start_order(tmp_path):
    def check_order(ctx):
        operations = ctx.history.operations
        assert isinstance(operations, RecordSequence)
        numbers = [operation.args for operation in operations if operation.worker == "w1"]
        assert numbers == list(range(len(numbers)))
        assert operations == sorted(operations, key=lambda operation: operation.start_ns)

    def put_many_numbers(ctx):
        for number in count():
            ctx.record("put", number)
            if number > 500 and not ctx.running:
                return
            time.sleep(0.0005)

    workers = [ninelives.Worker(put_many_numbers, lifetime="loop")] * 2
    scenario = ninelives.Scenario(store="sqlite", workers=workers, checks=[check_order])
    result = ninelives.run(scenario, duration=0.2, faults=[], out=tmp_path)
    assert result.verdict == "pass", result
    assert len(read_history(tmp_path).operations) == result.stats["operations"]
