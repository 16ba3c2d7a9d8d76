"""Replaying and validating the registry's vector files."""

import codecs
from contextlib import closing
from pathlib import Path

import pytest

from ninelives.harness.conformance.report import build_transcript_entries
from ninelives.harness.model.errors import BadInput
from ninelives.scenarios.lease.conformance import suite
from ninelives.scenarios.lease.conformance.broken import ClaimableAtExpiry

SAMPLE_PATH = Path(__file__).with_name("schedules.jsonl")


def replay_file(path, factory=None, store=None):
    with closing(suite.create_target(factory, store)) as target:
        return [suite.run_case(case, target) for case in suite.load_vector_cases(path)]


def write_edited_sample(directory, old, new):
    text = SAMPLE_PATH.read_text("utf-8")
    assert old in text
    (path := directory / "edited.jsonl").write_text(text.replace(old, new), "utf-8")
    return path


@pytest.mark.parametrize("store", ["sqlite", "redis", "postgres"])
def test_upstream_vectors_pass_with_same_transcript_as_memory(shared, store):
    path = shared / "vectors" / "registry.jsonl"
    results = replay_file(path, store=store)
    assert [result.status for result in results] == ["pass"] * 142
    assert build_transcript_entries("", results) == build_transcript_entries("", replay_file(path))


def test_wrong_result_fails_and_names_its_call():
    lapse_result, top_result = replay_file(SAMPLE_PATH, ClaimableAtExpiry)
    assert lapse_result.status == "fail"
    assert "claim(['größe'], 15) -> p1 held by r2 until 25" in lapse_result.reason
    assert top_result.status == "pass"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"expiry":15', '"expiry":14'),
        ('"expiry":15', '"expiry":16'),
        ('"Deferred","reclaimable_at":77', '"Deferred","reclaimable_at":76'),
        ('"Deferred","reclaimable_at":77', '"Deferred","reclaimable_at":78'),
        ('"Deferred","reclaimable_at":77', '"Available"'),
        ('"Deferred","reclaimable_at":77', '"Settled"'),
        ('"Held","retainer":"r1","expiry":15', '"Settled"'),
    ],
)
def test_wrong_final_state_fails_without_dump(tmp_path, old, new):
    assert sorted(
        result.status for result in replay_file(write_edited_sample(tmp_path, old, new))
    ) == ["fail", "pass"]


def test_file_with_bom_and_crlf_gives_same_results(tmp_path):
    path = tmp_path / "my vectors.jsonl"
    path.write_bytes(codecs.BOM_UTF8 + SAMPLE_PATH.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert [result.observed for result in replay_file(path)] == [
        result.observed for result in replay_file(SAMPLE_PATH)
    ]
    assert [result.status for result in replay_file(path)] == ["pass", "pass"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"now":5,', '"now":-5,', "line 1: .*from 0 to 2"),
        ("18446744073709551614", "18446744073709551616", "line 2: "),
        ('"now":5,', '"now":5.0,', "line 1: .*Expected `int`"),
        ('"00ff"', '"0g"', "line 1: .*hexadecimal"),
        ('"op":"fulfill"', '"op":"finish"', "line 1: .*finish"),
        ('"retainer":"u1"', '"retainer":"r7"', "line 1: .*r7"),
        ('{"error":"NotHeld"}', "{}", "line 1: .*`ok`.*`error`"),
        ('"name":"top"', '"name":"lapse"', "line 2: .*'lapse'"),
        ('0002","state"', '0003","state"', "line 2: .*`seeded`.*`final`"),
        ('{"name":"top"', '{"deep":' + "[" * 100_000, "line 2: "),
    ],
    ids=range(10),
)
def test_invalid_vector_raises_bad_input_with_line_number(tmp_path, old, new, message):
    with pytest.raises(BadInput, match=message):
        suite.load_vector_cases(write_edited_sample(tmp_path, old, new))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n", "holds no schedule"), ("{}".encode("utf-16"), "UTF-8"), (b" " * 2**24, "16 MiB")],
    ids=["empty", "utf-16", "long"],
)
def test_file_without_vectors_raises_bad_input(tmp_path, content, message):
    (path := tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        suite.load_vector_cases(path)
