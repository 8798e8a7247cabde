"""The ways in which models write tool calls.

Reading never raises and takes linear time. Each pattern steps over strings, so that an argument may
itself hold any marker.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from envfarm.policy.protocol import Call

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_QUOTED = r"'(?:[^'\\\n]|\\.)*+'"
_LINE_START = r"(?:(?m:^)|(?<=</think>))"
_BRACKET = re.compile(rf"{_STRING}?|(?P<open>[\[{{])|(?P<close>[\]}}])")


class _Fault(ValueError):
    """Why some text is not a call, in words for the model."""


class Syntax(ABC):
    name: str
    start: str
    """A pattern for the beginning of a call."""
    markers: tuple[str, ...] = ()
    """Text that some tokenizers have a control token for."""
    signs: tuple[str, ...] = ()
    """What a prompt that teaches this syntax holds."""
    result_roles: tuple[str, ...] = ("tool",)
    """The roles in which the model may have learnt to hear outputs, the likeliest first."""
    parallel = True
    _arguments = "arguments"

    @abstractmethod
    def read(self, text: str, position: int) -> tuple[list[Call], int]:
        """The calls whose `start` ends at `position`, and where they end."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str: ...

    def calls_in(self, text: str) -> list[Call]:
        """The call that a bare JSON object stands for, if it is a sound one."""
        with suppress(_Fault):
            return [call for call in [self._call(_load(text))] if not call.malformed]
        return []

    def malformed(self, cause: object, tool: str = "") -> Call:
        shape = self.write([Call("TOOL", {"NAME": "VALUE"})])
        return Call(tool, malformed=f"The tool call was not run: {cause}. Write {shape}")

    def _object(self, call: Call) -> dict[str, Any]:
        return {"name": call.tool, self._arguments: call.args}

    def _call(self, value: Any) -> Call:
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
            return self.malformed('it is not an object with a string "name"')
        known = {"name", self._arguments, *["type"] * (value.get("type") == "function")}
        if unknown := sorted(value.keys() - known):
            return self.malformed(f"it has the unknown key {json.dumps(unknown[0][:80])}", name)
        if not isinstance(arguments := value.get(self._arguments, {}), dict):
            return self.malformed(f'"{self._arguments}" is not an object', name)
        return Call(name, arguments)


class Hermes(Syntax):
    name = "hermes"
    start, _CLOSE = markers = ("<tool_call>", "</tool_call>")
    signs = (start, '"arguments"')
    # Stopping at `<` and `\`, which JSON has only in strings, keeps failed matches from piling up.
    _WHOLE = re.compile(rf'(?:{_STRING}|[^"<\\])*+(?={_CLOSE})')

    def __init__(self, padding: str = "\n") -> None:
        self._padding = padding

    def read(self, text: str, position: int) -> tuple[list[Call], int]:
        whole = self._WHOLE.match(text, position)
        end = whole.end() if whole else text.find(self._CLOSE, position)
        if end < 0:
            return [self.malformed(f"{self._CLOSE} is missing")], len(text)
        try:
            call = self._call(_load(text[position:end]))
        except _Fault as fault:
            call = self.malformed(fault)
        return [call], end + len(self._CLOSE)

    def write(self, calls: Sequence[Call]) -> str:
        blocks = ([self.start, _dump(self._object(call)), self._CLOSE] for call in calls)
        return "\n".join(map(self._padding.join, blocks))


class Granite(Syntax):
    name = "granite"
    # Told to write the control token, Granite 3.1 spells out `<tool_call>`, or leaves it out.
    start = r'<\|tool_call\|>\s*+|<tool_call>\s*+|\A\s*+(?=\[\s*+\{\s*+"(?:name|arguments)")'
    markers = signs = ("<|tool_call|>",)
    result_roles = ("tool_response", "tool")
    _ITEM = re.compile(r"(?:\A\[|\s*+,)\s*+(?=\{)")

    def read(self, text: str, position: int) -> tuple[list[Call], int]:
        end = _bracketed(text, position)
        try:
            value = _load(text[position:end])
        except _Fault as fault:
            return [*self._before_the_fault(text[position:end]), self.malformed(fault)], end
        items = value if value and isinstance(value, list) else [value]
        return [*map(self._call, items)], end

    def write(self, calls: Sequence[Call]) -> str:
        return self.markers[0] + _dump([*map(self._object, calls)])

    def _before_the_fault(self, items: str) -> Iterator[Call]:
        """A long list is often cut off. Its whole calls still count, as in the other syntaxes."""
        end = 0
        with suppress(_Fault):
            while item := self._ITEM.match(items, end):
                end = _bracketed(items, item.end())
                yield self._call(_load(items[item.end() : end]))


class Llama(Syntax):
    name = "llama"
    start = (
        r"<\|python_tag\|>\s*+"
        rf'|(?:{_LINE_START}|;)[ \t]*+(?=\{{\s*+"(?:name"|parameters"|type":\s*+"function"))'
    )
    result_roles = ("tool", "ipython")
    parallel = False
    _arguments = "parameters"

    def read(self, text: str, position: int) -> tuple[list[Call], int]:
        end = _bracketed(text, position)
        try:
            return [self._call(_load(text[position:end]))], end
        except _Fault as fault:
            return [self.malformed(fault)], end

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(_dump(self._object(call)) for call in calls)


class Plain(Syntax):
    """`CALL tool(name=value)` on a line. Small models get this right far more often than JSON."""

    name = "plain"
    # "Call" also begins sentences, so it counts only on a line that holds nothing but a call.
    start = rf"{_LINE_START}[ \t`]*+CALL[ \t]++|(?m:^Call (?=\w++\(.*\)$))"
    _ARGUMENTS = rf"""(?:{_STRING}|{_QUOTED}|[^()"'\n]|\n(?!{start}))*+"""
    _CALL = re.compile(rf"([\w.-]*+)(?:\(({_ARGUMENTS})(\)`*+)?)?")
    _PIECE = re.compile(
        rf"{_STRING}|(?P<quoted>{_QUOTED})|(?P<word>[\w.+-]++)(?P<key>\s*+=)?|(?P<last>,\s*+\Z)"
    )

    def read(self, text: str, position: int) -> tuple[list[Call], int]:
        match = self._CALL.match(text, position)
        assert match
        tool, arguments, closed = match.groups()
        if closed:
            try:
                return [Call(tool, _load(self._as_json(arguments)))], match.end()
            except _Fault:
                cause = "each argument must be a name, an equals sign and a JSON value"
        else:
            cause = r"a bracket or a quote is missing, or a string has a line break in place of \n"
        line_end = text.find("\n", match.end())
        return [self.malformed(cause, tool)], line_end if line_end >= 0 else len(text)

    def write(self, calls: Sequence[Call]) -> str:
        def argument(pair: tuple[str, Any]) -> str:
            name, value = pair
            return (f"{name}=" if re.fullmatch(r"\w+", name) else f"{_dump(name)}: ") + _dump(value)

        return "\n".join(
            f"CALL {call.tool}({', '.join(map(argument, call.args.items()))})" for call in calls
        )

    def _as_json(self, arguments: str) -> str:
        """A call looks like Python, so Python's spellings of values are taken too."""

        def convert(piece: re.Match[str]) -> str:
            if piece["key"]:
                return f'"{piece["word"]}":'
            if piece["quoted"]:
                requoted = {"\\'": "'", '"': '\\"'}
                inner = re.sub(r'\\.|"', lambda m: requoted.get(m[0], m[0]), piece[0][1:-1])
                return f'"{inner}"'
            constants = {"True": "true", "False": "false", "None": "null"}
            return "" if piece["last"] else constants.get(piece[0], piece[0])

        return "{" + self._PIECE.sub(convert, arguments) + "}"


def _bracketed(text: str, start: int) -> int:
    """Where the array or object that begins at `start` ends, even if it is not valid JSON."""
    if not text.startswith(("[", "{"), start):
        return start
    depth = 0
    for piece in _BRACKET.finditer(text, start):
        depth += bool(piece["open"]) - bool(piece["close"])
        if not depth:
            return piece.end()
    return len(text)


def _load(text: str) -> Any:
    try:
        value = from_json(text.encode(errors="replace"), allow_inf_nan=False)
        json.dumps(value, allow_nan=False)  # 1e999 is valid JSON, but no transcript can hold it.
    except ValueError as error:
        raise _Fault(f"it is not valid JSON ({error})") from None
    return value


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
