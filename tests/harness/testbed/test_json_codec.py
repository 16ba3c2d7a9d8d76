"""Strict JSON parsing, and RFC 8785 digests."""

import hashlib

import pytest

from ninelives.harness.testbed.json_codec import (
    MAX_DOCUMENT_BYTES,
    MAX_NESTING_DEPTH,
    compute_digest,
    parse_document,
)


def test_parse_document_reads_numbers_like_ecmascript():
    assert repr(parse_document(b"[1.0, 1e2, -0, -0.0, 0.0, 0.5]")) == "[1, 100, -0.0, -0.0, 0, 0.5]"


def test_compute_digest_hashes_rfc_8785_form():
    document = parse_document(
        '{"\uffff": 1.0, "😀": [-0, 1e21, 1e-7, 9007199254740993], "a": "é\\n"}'
    )
    canonical = '{"a":"é\\n","😀":[0,1e+21,1e-7,9007199254740992],"\uffff":1}'
    assert compute_digest(document) == "sha256:" + hashlib.sha256(canonical.encode()).hexdigest()


@pytest.mark.parametrize(
    ("data", "expected_text"),
    [
        (b"1e999", "finite"),
        (b"9" * 5000, "finite"),
        (b'"\\ud800"', "Unicode"),
        (b'"\xe9"', "UTF-8"),
        (
            b"[" * (MAX_NESTING_DEPTH + 1) + b"1" + b"]" * (MAX_NESTING_DEPTH + 1),
            str(MAX_NESTING_DEPTH),
        ),
        (b"[" * 1_000_000, str(MAX_NESTING_DEPTH)),
        (b" " * MAX_DOCUMENT_BYTES + b"1", "16 MiB"),
    ],
    ids=lambda value: value[:8],
)
def test_parse_document_rejects_invalid_input(data, expected_text):
    with pytest.raises(ValueError, match=expected_text):
        parse_document(data)
