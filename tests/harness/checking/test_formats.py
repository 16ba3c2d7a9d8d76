"""Parsing Jepsen histories: JSON, JSON Lines and EDN, valid and malformed."""

import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninelives.harness.checking.edn import EdnError, read_events
from ninelives.harness.checking.models import check_model
from ninelives.harness.checking.values import MAP_ENTRIES
from ninelives.harness.model.errors import BadInput

EVENTS = [
    {"process": 0, "type": "invoke", "f": "txn", "value": [["append", "é", 1]]},
    {"process": "nemesis", "type": "info", "f": "cut", "value": {"n1": ["n2"]}},
    {"process": 0, "type": "ok", "f": "txn", "value": [["append", "é", 1]]},
    {"process": 1, "type": "invoke", "f": "txn", "value": [["r", "é", None]]},
    {"process": 1, "type": "ok", "f": "txn", "value": [["r", "é", []]]},
]
LINES = "\n".join(json.dumps(event, ensure_ascii=False) for event in EVENTS)
ARRAY = "[\n" + LINES.replace("\n", ",\n") + "\n]"
EDN = """; a stale read
{:process 0, :type :invoke, :f :txn, :value [[:append "é" 1]]}
{:process :nemesis, :type :info, :f :cut, :value {"n1" #{"n2"}}}
#jepsen.history.Op{:process 0, :type :ok, :f :txn, :value [[:append "é" 1]]}
{:process 1 :type :invoke :f :txn :value ([:r "é" nil])}
{:process 1, :type :ok, :f :txn, :value [[:r "é" []]]}
"""


@pytest.fixture
def check_content(tmp_path):
    def check_content(content):
        path = tmp_path / "a histöry"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return check_model(path, "strict-serializable")

    return check_content


@pytest.mark.parametrize(
    "text", [LINES, ARRAY, json.dumps(EVENTS, indent=2), EDN, f"[{EDN}]", f"({EDN})"]
)
def test_result_is_independent_of_format_and_byte_order_mark(check_content, text):
    expected = check_model(EVENTS, "strict-serializable")
    assert expected.verdict == "fail"
    assert check_content(text) == expected
    assert (
        check_content(codecs.BOM_UTF8 + f"\n{text}\n".replace("\n", " \r\n\r\n").encode())
        == expected
    )


@pytest.mark.parametrize("line_ending", ["\r", "\r\n"])
@pytest.mark.parametrize("text", [LINES, ARRAY, EDN])
def test_line_ending_changes_neither_result_nor_line_numbers(check_content, text, line_ending):
    assert check_content(text.replace("\n", line_ending)) == check_content(text)
    malformed = text.replace("invoke", "ok").replace("ok", "invoke", 1)
    with pytest.raises(BadInput, match=r"line [45]\b") as expected:
        check_content(malformed)
    with pytest.raises(BadInput) as actual:
        check_content(malformed.replace("\n", line_ending))
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("text", ["", "\n", "[]", "[ ]\n", "()", "; nothing"])
def test_empty_history_is_inconclusive(check_content, text):
    assert check_content(text).verdict == "inconclusive"


@pytest.mark.parametrize("text", [ARRAY, f"[{EDN}]"])
def test_sequence_truncated_at_any_byte_is_rejected(check_content, text):
    data = text.encode()
    for length in range(1, len(data)):
        with pytest.raises(BadInput, match=r"line \d"):
            check_content(data[:length])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES[:-9], "line 5: .*truncated"),
        (ARRAY[:-9], "line 6: .*truncated"),
        (EDN[:-9], "line 6: .*truncated"),
        (ARRAY.replace("null", "nil"), "line 5: JSON is malformed"),
        (ARRAY.replace('"ok"', '"okay"'), "line 4, event 2: not a Jepsen event: .*okay"),
        (LINES.replace('"process": 1, ', ""), "line 4: .*missing required field `process`"),
        (LINES.partition("\n")[2], "line 2: unpaired completion: process 0 has no open invoke"),
        (EDN.replace(":ok", ":invoke"), "line 4: process 0 invokes again .* line 2 is open"),
        (LINES.replace('"ok", "f": "txn"', '"ok", "f": "x"'), 'line 3: .* completes "x"'),
        (LINES.replace('"r"', '"w"'), "line 5: a transaction is a list of .*'w'"),
        (LINES.replace('"é", []', '"é", [true]'), "line 5: a transaction is .*bool"),
        (f"{LINES}\n{LINES}", 'line 6: 1 is appended to key "é" a second time'),
        (EDN.replace("nil])", "nil]]"), "line 5: .*unexpected ]"),
        (EDN.replace(":f :cut,", ":f"), "line 3: .*key without a value"),
        (EDN.encode("latin-1"), "line 2: the file is not UTF-8"),
        (LINES.encode("utf-16"), "line 1: the file is not UTF-8"),
        (ARRAY.encode("latin-1"), "line 4, event 2: .*Invalid UTF-8"),
        (
            "process,type\n0,invoke",
            'line 1: an event is a JSON object or an EDN map, not "process"',
        ),
        ("[" * 100_000, "nested more than 100 deep"),
        ('[{"value":' + "[" * 1_000_000, "nested too deeply"),
        ('{"value":' + "[" * 1_000_000, "line 1: values are nested too deeply"),
    ],
    ids=lambda value: "" if len(value) > 70 else None,
)
def test_malformed_file_error_names_file_line_and_cause(check_content, content, message):
    with pytest.raises(BadInput, match=f"a histöry.*{message}"):
        check_content(content)


def test_missing_or_oversized_file_is_rejected(tmp_path):
    with pytest.raises(BadInput, match="No such file"):
        check_model(tmp_path / "h", "serializable")
    with (tmp_path / "h").open("wb") as file:
        file.truncate(3 * 1024**3)
    with pytest.raises(BadInput, match="larger than 2 GiB"):
        check_model(tmp_path / "h", "serializable")


def test_edn_reader_parses_clojure_printer_output():
    text = r"""{:a/b [1 -2,3] :c [1.5 7N 2M 1e3 1/2 sym \] ##Inf] #_#_ :gone {:x 1}
        :d #inst "2020" :e #object[java.Thing 0x1f "a\"; b\n"] [1 2] true}"""
    assert [value for _, value in read_events(text)] == [
        {
            "a/b": [1, -2, 3],
            "c": [1.5, 7, 2.0, 1000.0, "1/2", "sym", r"\]", "##Inf"],
            "d": "2020",
            "e": ["java.Thing", "0x1f", 'a"; b\n'],
            MAP_ENTRIES: [[[1, 2], True]],
        }
    ]


EDN_TOKENS = [
    ":",
    ":a",
    ":b-2",
    "nil",
    "nils",
    "true",
    "1",
    "-2",
    "07",
    "3N",
    '"nil"',
    '"x"',
    "[",
    "]",
    "[]",
]


@given(st.lists(st.tuples(st.sampled_from([" ", " ", ", ", ""]), st.sampled_from(EDN_TOKENS))))
def test_flat_map_fast_path_matches_general_parser(tokens):
    def parse_edn(text):
        try:
            return [value for _, value in read_events(text)]
        except EdnError as error:
            return str(error)

    body = ":a" + "".join(separator + token for separator, token in tokens)
    assert parse_edn(f"{{{body}}}") == parse_edn(f"{{ {body}}}")
