"""Each failure to read a user's file is a BadInput that names the file."""

import codecs
import json

import pytest

from ninelives import BadInput
from ninelives.harness.storage.user_files import read_user_file


def test_read_user_file_removes_byte_order_mark_and_accepts_max_bytes(tmp_path):
    path = tmp_path / "input.json"
    path.write_bytes(codecs.BOM_UTF8 + b"[]")
    assert read_user_file(path, "a list", bytes, max_bytes=5) == b"[]"


@pytest.mark.parametrize(
    ("content", "max_bytes"),
    [(None, None), (b"[1]", 2), (b"[", None), (b"\xff\xff", None), (b"[" * 1_000_000, None)],
    ids=["missing", "too large", "malformed", "not UTF-8", "deeply nested"],
)
def test_read_user_file_with_unusable_file_raises_bad_input(tmp_path, content, max_bytes):
    path = tmp_path / "input.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(BadInput, match=path.name):
        read_user_file(path, "a list", json.loads, max_bytes)
