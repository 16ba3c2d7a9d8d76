"""Stored histories and transcripts."""

import codecs

import pytest

from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.history import Event, Header, History, Operation
from ninelives.harness.model.result import TraceEntry, Violation, build_result
from ninelives.harness.model.transcript import iter_differences
from ninelives.harness.output.text import format_result
from ninelives.harness.storage.history_files import read_history, write_history

HISTORY = History(
    Header(scenario="zählen", workers=("w1",)),
    [Operation("w1", 1, "put", {"at": 2**127, "text": "a\nb\0"}, start_ns=5)],
    [Event(7, "kill", "w1", 1)],
    final={"n": 1},
)


@pytest.fixture
def history_path(tmp_path):
    write_history(HISTORY, tmp_path)
    return tmp_path / "history.jsonl"


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text,
        lambda text: codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"),
        lambda text: b"\n" + text.replace(b"\n", b"\n\n").rstrip(),
    ],
)
def test_read_history_accepts_byte_order_mark_crlf_and_blank_lines(history_path, reformat):
    history_path.write_bytes(reformat(history_path.read_bytes()))
    assert read_history(history_path) == HISTORY


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:-8], "line 4"),
        (lambda text: text.replace(b'"version":1', b'"version":9'), "version 9"),
        (lambda text: text + text, "2 runs"),
        (lambda text: b"", "header"),
    ],
)
def test_read_history_of_corrupt_file_raises_bad_input(history_path, corrupt, message):
    history_path.write_bytes(corrupt(history_path.read_bytes()))
    with pytest.raises(BadInput, match=message):
        read_history(history_path)


def test_iter_differences_distinguishes_booleans_signed_zeros_and_absent_keys():
    left = {"same": 1, "flag": True, "zero": 0, "list": [1], "gone": None}
    right = {"same": 1.0, "flag": 1, "zero": -0.0, "list": [1, 2]}
    assert [difference.path for difference in iter_differences(left, right)] == [
        "flag",
        "gone",
        "list[1]",
        "zero",
    ]


def test_format_result_escapes_control_characters():
    text = format_result(build_result([Violation("k", "\x1b[2J", [TraceEntry("w1", "a\rb")])]))
    assert "\\x1b[2J" in text and "a\\rb" in text


def test_format_result_uses_singular_for_count_of_one():
    stats = {"kills_inside_operations": 1, "dropped_replies": 1, "server_crashes": 1, "kills": 2}
    assert format_result(build_result([], stats=stats)) == (
        "PASS  1 kill inside operations, 1 dropped reply, 1 server crash, 2 kills"
    )
