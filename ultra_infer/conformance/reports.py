"""This module writes the results of suites in the forms that other programs read: JSON and JUnit XML."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from ultra_infer.conformance.results import FAILURES, PASSES, Result

OUTCOMES = {
    "contract": ("passed", "unsupported", "failed"),
    "operators": ("right", "warned", "refused", "wrong", "crashed"),
    "random": ("right", "warned", "refused", "wrong", "crashed", "undecided"),
}
"""The outcomes that each suite can have, in the order in which they are reported."""

_ILLEGAL_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def counts(suite: str, results: Sequence[Result]) -> dict[str, int]:
    """Return the number of results with each of the suite's outcomes, zeros included."""
    tally = Counter(result.outcome for result in results)
    return {outcome: tally[outcome] for outcome in OUTCOMES[suite]}


def as_json(suites: dict[str, list[Result]]) -> dict[str, Any]:
    """Return the counts and the cases of each suite, as plain values that can be written as JSON."""
    return {
        suite: {"counts": counts(suite, results), "cases": [asdict(result) for result in results]}
        for suite, results in suites.items()
    }


def as_junit(suites: dict[str, list[Result]]) -> bytes:
    """Return a JUnit XML document. A case that neither passed nor failed is reported as skipped."""
    root = ElementTree.Element("testsuites")
    for suite, results in suites.items():
        element = ElementTree.SubElement(root, "testsuite", name=suite, tests=str(len(results)), errors="0")
        element.extend([_junit_case(suite, result) for result in results])
        element.set("failures", str(len(element.findall("testcase/failure"))))
        element.set("skipped", str(len(element.findall("testcase/skipped"))))
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _junit_case(suite: str, result: Result) -> ElementTree.Element:
    """Return a <testcase>. JUnit has fewer outcomes than the suites do, so the real one starts the message."""
    element = ElementTree.Element(
        "testcase", classname=f"{suite}.{result.group}", name=result.case, time=f"{result.seconds:.3f}"
    )
    if result.outcome not in PASSES:
        tag = "failure" if result.outcome in FAILURES else "skipped"
        message = _ILLEGAL_IN_XML.sub("?", f"{result.outcome}: {result.detail}")
        ElementTree.SubElement(element, tag, message=message)
    return element
