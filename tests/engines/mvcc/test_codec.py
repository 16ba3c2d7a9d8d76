"""The canonical encoding of versions and intents."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninelives.engines.mvcc import Intent, Version
from ninelives.engines.mvcc.codec import decode_intent, decode_version, encode, encode_ts
from ninelives.engines.mvcc.errors import Decode
from ninelives.engines.mvcc.records import MAX_TS, MAX_TXN_ID

timestamps = st.integers(0, MAX_TS)
values = st.none() | st.binary()
records = st.builds(Version, st.binary(), timestamps, values) | st.builds(
    Intent, st.binary(), st.integers(0, MAX_TXN_ID), timestamps, values, st.none() | timestamps
)
edits = st.lists(st.tuples(st.integers(0, 200), st.integers(0, 3), st.binary(max_size=3)))
DECODERS = {Version: decode_version, Intent: decode_intent}


def test_encode_matches_the_fixed_layout():
    assert encode(Version(b"k", 258, None)).hex() == "0201000000016b" + "00" * 14 + "010200"
    assert encode(Intent(b"", 1, 2, b"", 3)).hex() == "".join(
        ["0202", "00000000", f"{1:016x}", f"{2:032x}", "0100000000", f"01{3:032x}"]
    )


@given(records)
def test_decode_round_trips_and_rejects_truncated_or_extended_data(record):
    data = encode(record)
    decode = DECODERS[type(record)]
    assert decode(data) == record
    for invalid in [data + b"\0", *(data[:length] for length in range(len(data)))]:
        with pytest.raises(Decode):
            decode(invalid)


def check_mutated_encoding(record, edits):
    data = bytearray(encode(record))
    for offset, removed_count, added in edits:
        offset %= len(data) + 1
        data[offset : offset + removed_count] = added
    for decode in DECODERS.values():
        try:
            decoded = decode(bytes(data))
        except Decode:
            continue
        assert encode(decoded) == data


@given(records, edits)
@settings(max_examples=300)
def test_mutated_encoding_is_rejected_or_canonical(record, edits):
    check_mutated_encoding(record, edits)


@pytest.mark.soak
@given(records, edits)
@settings(max_examples=10_000)
def test_mutated_encoding_is_rejected_or_canonical_in_soak(record, edits):
    check_mutated_encoding(record, edits)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\1\1", "unknown format 1"),
        (b"\2\2", "kind 2"),
        (b"\2\1\xff\xff\xff\xff", "truncated"),
        (b"\2\1" + bytes(20) + b"\2", "presence flag 2"),
    ],
)
def test_decode_error_names_its_cause(data, cause):
    with pytest.raises(Decode, match=cause):
        decode_version(data)


@given(timestamps, timestamps)
def test_encoded_timestamps_sort_as_numbers(left, right):
    assert (encode_ts(left) < encode_ts(right)) == (left < right)
