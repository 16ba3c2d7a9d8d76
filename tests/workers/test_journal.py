"""A worker's journal, under SIGKILL, threads and forks."""

import json
import os
import threading
import time
from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from ninelives.harness.model.errors import BadInput
from ninelives.harness.storage.journal_merge import read_operations
from ninelives.workers.context import Context, WorkerConfig
from ninelives.workers.control_block import ControlBlock
from ninelives.workers.fork_server.client import ForkServer
from ninelives.workers.journal import Journal, read_complete_lines


def read_records(path):
    return [json.loads(line) for line in read_complete_lines(path).splitlines()]


def append_forever(directory):
    journal = Journal(directory / "journal")
    counter = ControlBlock(directory / "control_block")  # advance_ms counts the finished appends.
    for number in count(1):
        journal.append([number, "x" * (number % 3000)])
        counter.advance_ms = number


def test_journal_keeps_every_appended_record_after_sigkill(tmp_path):
    counter = ControlBlock(tmp_path / "control_block")
    with ForkServer() as fork_server:
        for record_count in range(1, 1000, 20):
            counter.advance_ms = 0
            (tmp_path / "journal").unlink(missing_ok=True)
            writer = fork_server.fork(append_forever, tmp_path)
            while counter.advance_ms < record_count:
                assert writer.wait(0.0002) is None
            writer.kill()
            writer.close()
            records = read_records(tmp_path / "journal")
            assert len(records) - counter.advance_ms in (0, 1)
            assert records == [[n, "x" * (n % 3000)] for n in range(1, len(records) + 1)]


def test_journal_keeps_records_of_concurrent_threads(tmp_path):
    journal = Journal(tmp_path / "journal")

    def append_records(name):
        for number in range(20_000):
            journal.append([name, number])

    threads = [threading.Thread(target=append_records, args=[name]) for name in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(read_records(tmp_path / "journal")) == [
        [name, n] for name in "abcd" for n in range(20_000)
    ]


def record_in_parent_and_child(directory):
    ctx = Context(WorkerConfig(output_directory=str(directory), origin_ns=time.monotonic_ns()))
    ctx.record("before")
    if not os.fork():
        ctx.record("child")
        os._exit(0)
    os.wait()
    ctx.record("after")
    with ctx.operation("refused") as op:
        op.fail("no")
    with ctx.operation("interrupted"):
        os._exit(0)


def test_context_records_each_outcome_across_fork(tmp_path):
    with ForkServer() as fork_server:
        child = fork_server.fork(record_in_parent_and_child, tmp_path)
        assert child.wait(60) == 0
        child.close()
    assert [(op.name, op.outcome) for op in read_operations(tmp_path)] == [
        ("before", "ok"),
        ("child", "ok"),
        ("after", "ok"),
        ("refused", "fail"),
        ("interrupted", "unknown"),
    ]


JOURNAL_FRAGMENTS = [
    b'[1,5,"a",null]\n',
    b'[-1,6,"ok",2]\n',
    b'[-1,6,"odd",2]\n',
    b"\0",
    b"[" * 5000,
    b"\n",
]


@given(st.lists(st.sampled_from(JOURNAL_FRAGMENTS) | st.binary(max_size=8)).map(b"".join))
def test_read_operations_parses_or_raises_bad_input_for_any_bytes(tmp_path_factory, content):
    directory = tmp_path_factory.getbasetemp() / "fuzzed"
    (directory / "journals").mkdir(parents=True, exist_ok=True)
    (directory / "journals" / "w1.1.99").write_bytes(content)
    try:
        assert all(op.worker == "w1" for op in read_operations(directory))
    except BadInput as error:
        assert "w1.1.99" in str(error)
