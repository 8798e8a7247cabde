"""Reads JUnit XML that a guest wrote."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, ParseError

from defusedxml.ElementTree import fromstring

from envfarm_graders.required import PASSED, Result

_OUTCOMES = {"failure": "failed", "error": "error", "skipped": "skipped"}
# GoogleTest and CTest mark a test that did not run by an attribute alone.
_NOT_RUN = {"notrun", "disabled", "skipped", "suppressed"}


def read_junit(documents: Iterable[bytes]) -> dict[str, Result]:
    """Each test as `classname::name`. One that is reported twice keeps its worse result."""
    results: dict[str, Result] = {}
    for document in documents:
        try:
            root = fromstring(document, forbid_dtd=True)
        except (ParseError, ValueError, LookupError) as error:
            raise ValueError(f"not JUnit XML: {error}") from None
        for case in root.iter("testcase"):
            name = "::".join(filter(None, (case.get("classname"), case.get("name"))))
            if results.get(name, Result(PASSED)).outcome == PASSED:
                results[name] = _result(case)
    return results


def _result(case: Element) -> Result:
    for child in case:
        if outcome := _OUTCOMES.get(child.tag):
            return Result(outcome, (child.get("message") or child.text or "").strip())
    return Result("not run" if _NOT_RUN & {case.get("status"), case.get("result")} else PASSED)
