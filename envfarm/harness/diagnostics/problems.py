"""Reads linters' reports, and writes each problem as an editor would."""

import posixpath
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

MOST_READ = 20_000
_MAX_LINE_CHARS = 1000
_MAX_MESSAGE_CHARS = 300
# As `a:1:2: `, as tsc's `a(1,2): `, and as the shells' `a: line 1: ` and `a: 1: `.
_PLACED = re.compile(
    r"(?P<path>\S.*?)(?::(?: line | )?|\()(?P<line>\d{1,9})(?:[:,](?P<column>\d{1,9}))?\)?: "
    r"(?:(?:fatal )?(?P<severity>error|warning|note|info|style):? )?"
    r"(?:(?P<code>[A-Z]{1,5}\d{1,5}|SyntaxError|invalid-syntax):? (?:\[\*\] )?)?"
    r"(?P<message>.*?)(?: \[(?P<last_code>[\w./@=-]{1,80})\])?"
)
# For ruff and flake8, which give no severity: the code would not compile, or would raise.
_IS_ERROR = re.compile(r"E9|F63|F7|F82|SyntaxError|invalid-syntax|.*(syntax error|undefined name)")
_SEVERITIES = {"note": "info", "style": "info"}


class Problem(NamedTuple):
    path: str
    line: int
    column: int
    severity: str
    message: str
    code: str | None

    def __str__(self) -> str:
        message = " ".join(self.message[:_MAX_MESSAGE_CHARS].split())
        code = f" [{self.code[:80]}]" if self.code else ""
        place = f"{self.path}:{max(self.line, 1)}:{max(self.column, 1)}"
        return f"{place}: {self.severity}: {message}{code}"


class _EslintMessage(BaseModel):
    line: int = 1
    column: int = 1
    severity: int
    message: str
    ruleId: str | None = None


class _EslintFile(BaseModel):
    filePath: str
    messages: list[_EslintMessage]


_ESLINT = TypeAdapter(list[_EslintFile])


def problems_in(report: str, workspace: str) -> list[Problem]:
    """Paths in the workspace become relative to it."""
    found = _from_eslint(report) if report.startswith('[{"filePath"') else _from_lines(report)
    return [p._replace(path=relative(p.path, workspace)) for p in islice(found, MOST_READ)]


def relative(path: str, workspace: str) -> str:
    whole = "/" + posixpath.normpath(posixpath.join(workspace, path)).lstrip("/")
    return "." if whole == workspace else whole.removeprefix(posixpath.join(workspace, ""))


def _from_lines(report: str) -> Iterator[Problem]:
    for text in report.split("\n"):
        if found := _PLACED.fullmatch(text[:_MAX_LINE_CHARS].rstrip()):
            code, message = found["code"] or found["last_code"], found["message"]
            guess = "error" if _IS_ERROR.match(code or message.lower()) else "warning"
            severity = _SEVERITIES.get(found["severity"], found["severity"] or guess)
            line, column = int(found["line"]), int(found["column"] or 1)
            yield Problem(found["path"], line, column, severity, message, code)


def _from_eslint(report: str) -> Iterator[Problem]:
    try:
        files = _ESLINT.validate_json(report.partition("\n")[0])
    except ValidationError:
        return
    for file in files:
        for m in file.messages:
            severity = "error" if m.severity == 2 else "warning"
            yield Problem(file.filePath, m.line, m.column, severity, m.message, m.ruleId)
