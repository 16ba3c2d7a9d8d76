"""Decoding the result records of queues, without executing a pickle."""

import json
import pickle
import zlib
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninelives import Inconclusive
from ninelives.harness.model.history import Event, History
from ninelives.scenarios.queues.results import read_field, read_result_state

KEYS = st.sampled_from(["s", "r", "a"])
VALUES = st.recursive(
    KEYS | st.booleans() | st.integers() | st.binary() | st.builds(ValueError, KEYS),
    lambda values: st.lists(values) | st.tuples(values, values) | st.dictionaries(KEYS, values),
)


@given(VALUES, st.booleans() | KEYS, VALUES, st.integers(0, pickle.HIGHEST_PROTOCOL))
def test_read_field_ignores_nested_keys_of_a_pickle(before, expected, after, protocol):
    record = pickle.dumps({"a": before, "s": expected, "r": after}, protocol)
    assert read_field(record, "s") == expected


@pytest.mark.parametrize("encode", [msgspec.json.encode, msgspec.msgpack.encode])
def test_read_field_decodes_json_and_messagepack(encode):
    assert read_field(encode({"r": {"s": True}, "s": False}), "s") is False


def test_read_field_runs_no_code_from_a_pickle(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return Path.touch, (tmp_path / "created",)

    assert read_field(pickle.dumps({"r": FileCreator(), "s": True}), "s") is True
    assert not (tmp_path / "created").exists()


@given(st.binary(), st.integers(0, 30))
def test_read_field_gives_none_for_a_malformed_record(suffix, length):
    assert read_field(pickle.dumps({"a": [1, (2, 3)], "r": 4})[:length] + suffix, "absent") is None


def test_undecodable_result_is_inconclusive_only_after_a_reported_failure():
    record = zlib.compress(json.dumps({"s": False}).encode())
    ctx = SimpleNamespace(history=History(events=[Event(0, "report", "w1", 1, "", "fail job-1")]))
    assert read_result_state(ctx, "job-2", record, "s", {}) == "done"
    with pytest.raises(Inconclusive, match="job-1"):
        read_result_state(ctx, "job-1", record, "s", {})
