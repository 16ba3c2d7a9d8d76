"""Writes a campaign's result as JUnit XML, with a test case for each cell and each comparison.

A campaign that did not pass always has at least one failure or error in the file.
"""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from ninelives.crash.atomic_files import open_atomically
from ninelives.harness.campaign.aggregation import TRANSCRIPTS_DIFFER
from ninelives.harness.campaign.result import CampaignResult, Cell, TranscriptComparison
from ninelives.harness.model.formatting import escape_control_characters
from ninelives.harness.model.result import Verdict
from ninelives.harness.output.text import format_result

JUNIT_FILE = "junit.xml"

_TAGS_BY_COUNT_ATTRIBUTE = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def write_junit(result: CampaignResult, directory: Path) -> None:
    name = _escape_text(result.name)
    suite = Element("testsuite", name=name, time=str(result.stats["seconds"]))
    suite.extend(map(_create_cell_case, result.cells))
    suite.extend(map(_create_comparison_case, result.comparisons))
    has_failing_case = any(suite.findall(f"testcase/{tag}") for tag in ("failure", "error"))
    if result.verdict != Verdict.PASS and not has_failing_case:
        case = SubElement(suite, "testcase", classname="campaign", name=name)
        _add_status(case, "error", str(result.verdict), "; ".join(result.reasons))
    suite.set("tests", str(len(suite)))
    for attribute, tag in _TAGS_BY_COUNT_ATTRIBUTE.items():
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    root = Element("testsuites", suite.attrib)
    root.append(suite)
    indent(root)
    with open_atomically(directory / JUNIT_FILE) as file:
        ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)


def _create_cell_case(cell: Cell) -> Element:
    case = Element("testcase", classname=_escape_text(cell.scenario), name=cell.name)
    if (result := cell.result) is None:
        _add_status(case, "error", "not run", "the campaign ended before this cell did")
        return case
    case.set("time", str(result.stats.get("seconds", 0)))
    if result.verdict == Verdict.FAIL:
        violation = result.violations[0]
        _add_status(case, "failure", violation.kind, violation.message, format_result(result))
    elif result.verdict == Verdict.INCONCLUSIVE:
        tag = "skipped" if cell.is_outdated else "error"
        _add_status(case, tag, "inconclusive", result.reasons[0], format_result(result))
    return case


def _create_comparison_case(comparison: TranscriptComparison) -> Element:
    case = Element("testcase", classname="transcripts", name=" = ".join(comparison.cells))
    if differences := comparison.differences:
        _add_status(case, "failure", TRANSCRIPTS_DIFFER, differences[0], "\n".join(differences))
    return case


def _add_status(case: Element, tag: str, kind: str, message: str, body: str = "") -> None:
    element = SubElement(case, tag, type=_escape_text(kind), message=_escape_text(message))
    element.text = _escape_text(body)


def _escape_text(text: str) -> str:
    """XML cannot contain control characters, U+FFFE or U+FFFF, even as character references."""
    return re.sub("[\ufffe\uffff]", "\ufffd", escape_control_characters(text))
