"""Reads test results from what a runner printed. A guest wrote it, so every step is linear."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from envfarm.farm.vm import VM
from envfarm_graders.required import MAX_TESTS, PASSED, TOO_MANY_TESTS, Result

LogFormat = Literal["pytest", "unittest", "sympy"]
FAILED, ERROR, SKIPPED, XPASSED = "failed", "error", "skipped", "passed unexpectedly"

_MAX_LOG_BYTES = 32 << 20
_MAX_LINES = 1_000_000
_LINE_CHARS = 20_000
_SHOWN_CHARS = 4000
# Where one name has several results, the first of these stands.
_PRECEDENCE = (FAILED, ERROR, PASSED, SKIPPED, XPASSED)
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")
_PYTEST = {"PASSED": PASSED, "XFAIL": PASSED, "FAILED": FAILED, "ERROR": ERROR}
_PYTEST |= {"SKIPPED": SKIPPED, "XPASS": XPASSED}
_WORD = "|".join(_PYTEST)
_WORD_FIRST = re.compile(rf"(?:\[gw\d+\] (?:\[ *\d+%\] )?)?({_WORD}) (.+)")
_WORD_LAST = re.compile(rf" ({_WORD})(?= |$)")
_UNITTEST = {"ok": PASSED, "OK": PASSED, "FAIL": FAILED, "ERROR": ERROR, "skipped": SKIPPED}
_UNITTEST_FAULT = re.compile(r"(FAIL|ERROR): (\S+ \([^()\s]+\))")
_SYMPY = {"ok": PASSED, "F": FAILED, "E": ERROR}

_Found = Iterator[tuple[str, Result]]


async def fetch_log(vm: VM, path: str) -> str:
    """Raises `OSError` if it is gone or too large."""
    # A process that the tests left behind must not rewrite it.
    await vm.link.call("kill_all")
    return (await vm.as_root().read(path, max_bytes=_MAX_LOG_BYTES)).decode(errors="replace")


def tail(log: str) -> str:
    return log[-_SHOWN_CHARS:].strip()


def read_log(log: str, kind: LogFormat) -> dict[str, Result]:
    """Raises `ValueError` for a flood."""
    if log.count("\n") > _MAX_LINES:
        raise ValueError(f"the tests printed over {_MAX_LINES} lines")
    lines = (_COLOUR.sub("", line[:_LINE_CHARS]).rstrip() for line in log.split("\n"))
    return merged(_READERS[kind](lines), MAX_TESTS)


def merged(found: Iterable[tuple[str, Result]], limit: int | None = None) -> dict[str, Result]:
    results: dict[str, Result] = {}
    for name, result in found:
        results[name] = min(result, results.get(name, result), key=_precedence)
        if limit and len(results) > limit:
            raise ValueError(TOO_MANY_TESTS)
    return results


def _precedence(result: Result) -> int:
    return _PRECEDENCE.index(result.outcome)


def _pytest(lines: Iterable[str]) -> _Found:
    """Both the summary that `-rA` prints, and the lines of `-v` with or without xdist."""
    for line in lines:
        if first := _WORD_FIRST.fullmatch(line):
            name, message = (first[2], "") if first[1] == "PASSED" else _split_message(first[2])
            yield name, Result(_PYTEST[first[1]], message)
        elif "::" in line and (last := _WORD_LAST.search(line, _end_of_parameters(line))):
            yield line[: last.start()].partition(" <- ")[0], Result(_PYTEST[last[1]])


def _split_message(text: str) -> tuple[str, str]:
    at = text.find(" - ", _end_of_parameters(text))
    return (text, "") if at < 0 else (text[:at], text[at + 3 :])


def _end_of_parameters(text: str) -> int:
    """They may hold any word. 0 for a test that has none."""
    if not 0 < text.find("[") < text.find(" "):
        return 0
    ends = (text.find(f"] {after}") for after in ("- ", "<- ", *_PYTEST))
    return min((end for end in ends if end >= 0), default=len(text))


def _unittest(lines: Iterable[str]) -> _Found:
    """A test's name is all that comes before the dots, which may be its docstring."""
    waiting = ""
    for line in map(str.strip, lines):
        name, dots, rest = f"{line} ".rpartition(" ... ")
        outcome = _UNITTEST.get(next(iter(rest.split(maxsplit=1)), ""))
        if fault := _UNITTEST_FAULT.match(line):
            yield fault[2], Result(_UNITTEST[fault[1]])
        elif dots and outcome:
            # Other output, or a test that never ended its line, may come first.
            for spelling in {name, name.rpartition("...")[2].strip()}:
                yield spelling, Result(outcome)
            waiting = ""
        elif dots:
            waiting = name
        elif waiting and line in ("ok", "FAIL", "ERROR"):
            yield waiting, Result(_UNITTEST[line])
            waiting = ""


def _sympy(lines: Iterable[str]) -> _Found:
    for line in lines:
        words = line.removesuffix("[OK]").removesuffix("[FAIL]").split()
        if len(words) > 1 and words[0].startswith("test_") and words[-1] in _SYMPY:
            yield words[0], Result(_SYMPY[words[-1]])


_READERS: dict[LogFormat, Callable[[Iterable[str]], _Found]] = {
    "pytest": _pytest,
    "unittest": _unittest,
    "sympy": _sympy,
}
