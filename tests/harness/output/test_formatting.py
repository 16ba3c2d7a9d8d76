"""The formatting helpers that the reports share with the other layers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninelives.harness.model.formatting import create_slug, format_duration, truncate_text
from ninelives.harness.model.result import Result, TraceEntry, Verdict, Violation
from ninelives.harness.output.text import format_result


@given(st.text(), st.integers(0, 30), st.booleans())
def test_truncate_text_changes_only_text_above_max_length(text, max_length, keep_end):
    truncated_text = truncate_text(text, max_length, keep_end=keep_end)
    assert len(truncated_text) <= max_length
    assert (truncated_text == text) == (len(text) <= max_length)


def test_truncate_text_removes_end_or_middle():
    assert truncate_text("abcdefghijkl", 9) == "abcdef..."
    assert truncate_text("abcdefghijkl", 9, keep_end=True) == "ab ... kl"


def test_create_slug_skips_none_and_replaces_path_characters():
    assert create_slug("run", None, "../a b.py:x", 7) == "run-a-b-py-x-7"
    assert create_slug("abc def", max_length=4) == "abc"


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(5e-5, "50 µs"), (1e-3, "1 ms"), (0.9999, "1000 ms"), (90, "90 s"), (150, "2.5 min")],
)
def test_format_duration_selects_unit(seconds, expected):
    assert format_duration(seconds, use_subsecond_units=True) == expected


def test_trace_that_two_violations_share_is_printed_once():
    traces = [[TraceEntry(worker="w1", text=text)] for text in ("GET a", "GET a", "GET b")]
    violations = [Violation(f"kind{i}", "text", trace=trace) for i, trace in enumerate(traces)]
    text = format_result(Result(verdict=Verdict.FAIL, violations=violations))
    assert [text.count(part) for part in ("GET a", "same as above", "GET b")] == [1, 1, 1]
