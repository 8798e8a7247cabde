"""Splits a Dockerfile's text into instructions, as Docker does."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=\s*(.*?)\s*", re.IGNORECASE)
_CONTINUED = re.compile(r"\\[ \t]*$")
_FLAG = re.compile(r"--([^\s=]+)(?:=(\S*))?(?:\s+|$)")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?([-+])([^{}]*))?\})")
# Quoted text, escapes and arithmetic are matched only to skip the `<<` in them.
_HEREDOC = re.compile(
    r"""(?<!\S)\d*<<(?P<dash>-?)\s*(?P<quote>["']?)(?P<name>\w[\w.-]*)(?P=quote)(?![^\s;|&>)])"""
    r"""|\\.|"(?:\\.|[^"\\])*"|'[^']*'|\(\(.*?\)\)"""
)


class Fault(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"{line}: {cause}")


class Heredoc(NamedTuple):
    marker: str
    """As it is written in the instruction."""
    name: str
    is_quoted: bool
    body: str


class Instruction(NamedTuple):
    line: int
    keyword: str
    text: str
    flags: tuple[tuple[str, str], ...] = ()
    heredocs: tuple[Heredoc, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.keyword, *(f"--{k}={v}" for k, v in self.flags), self.text])


def split_instructions(text: str) -> Iterator[Instruction]:
    """Raises `Fault`. `text` has LF line ends."""
    _check_directives(lines := text.split("\n"))
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        if _is_blank(line) or not (words := _joined(line, numbered).split(maxsplit=1)):
            continue
        keyword = words[0].upper()
        flags, rest = _split_flags("".join(words[1:]).strip())
        may_have_heredocs = keyword in ("RUN", "COPY", "ADD") and "<<" in rest
        markers = _HEREDOC.finditer(rest) if may_have_heredocs else iter(())
        heredocs = tuple(_heredoc(m, numbered, number) for m in markers if m["name"])
        yield Instruction(number, keyword, rest, flags, heredocs)


def expanded(text: str, variables: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        found = variables.get(match[1] or match[2], "")
        if match[3] == "+":
            return found and expanded(match[4], variables)
        return found or expanded(match[4] or "", variables)

    return _VARIABLE.sub(value, text)


def _check_directives(lines: list[str]) -> None:
    for number, line in enumerate(lines, 1):
        if not (directive := _DIRECTIVE.fullmatch(line)):
            return
        name, value = directive[1].lower(), directive[2]
        if name == "escape" and value != "\\":
            raise Fault(number, "the escape directive is not supported")
        if name == "syntax" and "docker/dockerfile" not in value:
            raise Fault(number, "a syntax other than docker/dockerfile is not supported")


def _is_blank(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def _joined(line: str, following: Iterator[tuple[int, str]]) -> str:
    parts = []
    while end := _CONTINUED.search(line):
        parts.append(line[: end.start()])
        line = next((text for _, text in following if not _is_blank(text)), "")
    return "".join(parts) + line


def _split_flags(text: str) -> tuple[tuple[tuple[str, str], ...], str]:
    flags = []
    while flag := _FLAG.match(text):
        flags.append((flag[1], flag[2] or ""))
        text = text[flag.end() :]
    return tuple(flags), text


def _heredoc(marker: re.Match[str], following: Iterator[tuple[int, str]], start: int) -> Heredoc:
    body: list[str] = []
    for _, line in following:
        line = line.lstrip("\t") if marker["dash"] else line
        if line == marker["name"]:
            return Heredoc(marker[0], line, bool(marker["quote"]), "".join(body))
        body.append(line + "\n")
    raise Fault(start, f"no line ends the here-document {marker['name']}")
