"""Reads JUnit XML that a guest wrote, as a stream, so that a flood is refused early."""

from collections.abc import Iterable
from dataclasses import dataclass
from xml.parsers import expat

from envfarm_graders.required import MAX_TESTS, PASSED, TOO_MANY_TESTS, Result

_MAX_ELEMENTS = 500_000
# These bound the attributes, of which one tag may have any number before a handler sees it.
_MAX_QUOTES = 1_500_000
_SUITES = {"testsuite", "testsuites"}
_OUTCOMES = {"failure": "failed", "error": "error", "skipped": "skipped"}
# Surefire may count a test that passed on a rerun among its suite's failures.
_FAULTS = {"failure", "error", "flakyFailure", "flakyError"}
# GoogleTest and CTest mark a test that did not run by an attribute alone.
_NOT_RUN = {"notrun", "disabled", "skipped", "suppressed"}


class _TooLarge(ValueError):
    pass


@dataclass(slots=True)
class _Element:
    tag: str
    attributes: dict[str, str]
    faults_before: int
    text: list[str] | None = None
    """Kept only where it is the message of a result."""
    result: Result | None = None


def read_junit(documents: Iterable[bytes]) -> dict[str, Result]:
    """Each test as `classname::name`, and each suite that failed by itself under its own name.

    One that is reported twice keeps its worse result.
    """
    reader = _Reader()
    for document in documents:
        try:
            reader.read(document)
        except _TooLarge:
            raise
        except (expat.ExpatError, ValueError, LookupError) as error:
            raise ValueError(f"not JUnit XML: {error}") from None
    return reader.results


class _Reader:
    def __init__(self) -> None:
        self.results: dict[str, Result] = {}
        self._open = [_Element("", {}, 0)]
        self._elements = self._tests = self._faults = self._quotes = 0

    def read(self, document: bytes) -> None:
        self._quotes += document.count(b'"') + document.count(b"'")
        if self._quotes > _MAX_QUOTES:
            raise _TooLarge(f"over {_MAX_QUOTES} quotation marks")
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartDoctypeDeclHandler = _refuse_dtd
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._text
        parser.Parse(document, True)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._elements += 1
        if self._elements > _MAX_ELEMENTS:
            raise _TooLarge(f"over {_MAX_ELEMENTS} XML elements")
        self._open.append(_Element(tag, attributes, self._faults, [] if tag in _OUTCOMES else None))
        self._faults += tag in _FAULTS

    def _text(self, text: str) -> None:
        if (pieces := self._open[-1].text) is not None:
            pieces.append(text)

    def _end(self, tag: str) -> None:
        element, parent = self._open.pop(), self._open[-1]
        get = element.attributes.get
        if tag == "testcase":
            outcome = "not run" if _NOT_RUN & {get("status"), get("result")} else PASSED
            name = "::".join(filter(None, (get("classname"), get("name"))))
            self._record(name, element.result or Result(outcome))
        elif tag in _SUITES:
            if result := element.result or self._unexplained_fault(element):
                self._faults += 1
                self._record(get("name") or tag, result)
        elif tag in _OUTCOMES and (tag in _FAULTS or parent.tag == "testcase"):
            message = get("message") or "".join(element.text or ())
            parent.result = parent.result or Result(_OUTCOMES[tag], message.strip())

    def _unexplained_fault(self, suite: _Element) -> Result | None:
        counts = suite.attributes.get("errors", "") + suite.attributes.get("failures", "")
        if self._faults == suite.faults_before and counts.lstrip("0").isdecimal():
            return Result("error", "the suite counts a fault that none of its tests has")
        return None

    def _record(self, name: str, result: Result) -> None:
        self._tests += 1
        if self._tests > MAX_TESTS:
            raise _TooLarge(TOO_MANY_TESTS)
        if name not in self.results or self.results[name].outcome == PASSED:
            self.results[name] = result


def _refuse_dtd(*_: object) -> None:
    """Only a DTD can declare entities, which may expand without bound."""
    raise ValueError("it has a DTD")
