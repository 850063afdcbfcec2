"""A suite's results in the forms that other programs read."""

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
}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def counts(suite: str, results: Sequence[Result]) -> dict[str, int]:
    found = Counter(result.outcome for result in results)
    return {outcome: found[outcome] for outcome in OUTCOMES[suite]}


def as_json(suites: dict[str, list[Result]]) -> dict[str, Any]:
    return {name: {"counts": counts(name, found), "cases": list(map(asdict, found))} for name, found in suites.items()}


def as_junit(suites: dict[str, list[Result]]) -> bytes:
    """What is neither a pass nor a failure is skipped, with its outcome at the start of the message."""
    root = ElementTree.Element("testsuites")
    for name, results in suites.items():
        suite = ElementTree.SubElement(root, "testsuite", name=name, tests=str(len(results)), errors="0")
        for result in results:
            place = {"classname": f"{name}.{result.group}", "name": result.case, "time": f"{result.seconds:.3f}"}
            case = ElementTree.SubElement(suite, "testcase", place)
            if result.outcome not in PASSES:
                message = _NOT_XML.sub("?", f"{result.outcome}: {result.detail}")
                ElementTree.SubElement(case, "failure" if result.outcome in FAILURES else "skipped", message=message)
        for attribute, tag in (("failures", "failure"), ("skipped", "skipped")):
            suite.set(attribute, str(len(suite.findall(f"*/{tag}"))))
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))
