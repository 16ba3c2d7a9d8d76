"""`ninelives.check` takes the stored run's own result into account."""

import codecs

import msgspec
import pytest

import ninelives
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.result import (
    Reason,
    ReasonCode,
    Result,
    Verdict,
    Violation,
    build_result,
)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    out = tmp_path_factory.mktemp("stored") / "run"
    ninelives.run("lease", store="sqlite", faults=[], duration=0.3, workers=2, out=out)
    return out


@pytest.mark.parametrize("name", ["", "history.jsonl"])
@pytest.mark.parametrize(("reasons", "verdict"), [([], "pass"), (["no time"], "inconclusive")])
def test_check_carries_over_stored_inconclusive_reason(run_directory, name, reasons, verdict):
    (run_directory / "result.json").write_bytes(msgspec.json.encode(build_result([], reasons)))
    assert ninelives.check(run_directory / name).verdict == verdict


@pytest.mark.parametrize(
    ("stored", "expected_code"),
    [
        (build_result([], [Reason(ReasonCode.TIMEOUT, "no time")]), ReasonCode.TIMEOUT),
        (build_result([Violation("assertion", "w1 failed")]), ReasonCode.UNDECIDED),
        (Result(verdict=Verdict.INCONCLUSIVE, reasons=["no code"]), ReasonCode.UNDECIDED),
    ],
)
def test_check_gives_carried_over_reason_a_code(run_directory, stored, expected_code):
    (run_directory / "result.json").write_bytes(msgspec.json.encode(stored))
    assert ninelives.check(run_directory).reason_codes == [expected_code]


def test_check_reads_stored_result_with_byte_order_mark(run_directory):
    stored = msgspec.json.encode(build_result([], ["no time"]))
    (run_directory / "result.json").write_bytes(codecs.BOM_UTF8 + stored)
    assert ninelives.check(run_directory).verdict == "inconclusive"


def test_check_rejects_truncated_stored_result(run_directory):
    (run_directory / "result.json").write_text('{"verdict": "fail", "viol')
    with pytest.raises(BadInput, match=r"result\.json"):
        ninelives.check(run_directory)
