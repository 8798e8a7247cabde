"""The schemas of a judge's replies, and how they are read. An invalid one is a `ValueError`."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from envfarm.inputs import encodable
from envfarm.policy.chat import Completion, Token

_REASON_CHARS = 300
_KEPT_REASON_CHARS = 2000
_FIRST_WINS = {"first": 1.0, "second": 0.0, "neither": 0.5}
_HOLDS = re.compile(r'"holds"\s*:\s*(true|false)')


@dataclass(frozen=True)
class Verdict:
    value: float
    reason: str


def verdict_keys(count: int) -> list[str]:
    return [f"criterion_{number}" for number in range(1, count + 1)]


def verdicts_schema(count: int) -> dict[str, Any]:
    """An object and not an array, so that a server can enforce one verdict for each criterion."""
    verdict = _object(reason=_reason(), holds={"type": "boolean"})
    return _object(**dict.fromkeys(verdict_keys(count), verdict))


def comparison_schema() -> dict[str, Any]:
    return _object(reason=_reason(), better={"type": "string", "enum": [*_FIRST_WINS]})


def faults_schema(count: int, end: int) -> dict[str, Any]:
    fault = _object(reason=_reason(), call={"type": "integer", "minimum": 0, "maximum": end})
    return _object(**dict.fromkeys(verdict_keys(count), fault))


def _object(**properties: object) -> dict[str, Any]:
    closed = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _reason() -> dict[str, Any]:
    # Without a bound, a small model goes round in circles until its context is full.
    return {"type": "string", "maxLength": _REASON_CHARS}


def read_verdicts(count: int, completion: Completion) -> list[Verdict]:
    reply = _read_object(completion.text)
    keys = verdict_keys(count)
    if reply.keys() != set(keys):
        raise ValueError(f"it should have exactly one verdict for each of {count} criteria")
    reasons = {key: _read_reason(entry) for key, entry in reply.items()}
    holds = [entry.get("holds") for entry in reply.values()]
    if not all(isinstance(each, bool) for each in holds):
        raise ValueError("'holds' should be true or false")
    values = dict(zip(reply, _chances(holds, completion.tokens), strict=True))
    return [Verdict(values[key], reasons[key]) for key in keys]


def read_comparison(completion: Completion) -> Verdict:
    """Its value is the first attempt's share of the win."""
    reply = _read_object(completion.text)
    if (better := str(reply.get("better"))) not in _FIRST_WINS:
        raise ValueError(f"'better' should be one of {', '.join(_FIRST_WINS)}")
    return Verdict(_FIRST_WINS[better], _read_reason(reply))


def read_faults(count: int, end: int, completion: Completion) -> list[int]:
    """For each criterion, the number of a call."""
    reply = _read_object(completion.text)
    entries = map(reply.get, verdict_keys(count))
    given = (entry.get("call") for entry in entries if isinstance(entry, dict))
    calls = [call for call in given if type(call) is int and 0 <= call <= end]
    if len(calls) != count:
        raise ValueError(f"each of {count} criteria should have a 'call' from 0 to {end}")
    return calls


def _read_object(text: str) -> dict[str, Any]:
    """JSON amid prose is not searched for: it may be the policy's, which the judge only quoted."""
    # A chat template may write the opening tag. The reasoning or a reason may quote the other.
    for answer in (text, text.partition("</think>")[2], text.rpartition("</think>")[2]):
        if isinstance(reply := _parse(answer.strip()), dict):
            return reply
    raise ValueError(f"it is not a JSON object: {answer.strip()[:100]!r}")


def _parse(text: str) -> object:
    if text.startswith("```") and text.endswith("```"):
        text = text[3:-3].removeprefix("json")
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _read_reason(entry: object) -> str:
    if not isinstance(entry, dict) or not isinstance(reason := entry.get("reason"), str):
        raise ValueError("each verdict should have a 'reason'")
    # A judge may copy half a surrogate pair from the policy, and no transcript can hold that.
    return encodable(reason[:_KEPT_REASON_CHARS])


def _chances(holds: Sequence[bool], tokens: Sequence[Token]) -> list[float]:
    """How likely each verdict was to be true. Just 0 or 1, if the tokens do not tell."""
    # The last ones, as a model's reasoning comes first and may have drafts in it.
    found = [*_HOLDS.finditer("".join(token.text for token in tokens))][-len(holds) :]
    if [match[1] == "true" for match in found] != [*holds]:
        return [float(each) for each in holds]
    return [_chance(tokens, match) for match in found]


def _chance(tokens: Sequence[Token], verdict: re.Match[str]) -> float:
    offset = verdict.start(1)
    for token in tokens:
        if offset < len(token.text):
            break
        offset -= len(token.text)
    lead = token.text[:offset].strip()  # A token may be `":true`.
    mass = {"true": 0.0, "false": 0.0}
    for text, logprob in token.logprobs.items():
        start = text.strip().removeprefix(lead).strip().lower()
        for word in mass:
            if start and (word.startswith(start) or start.startswith(word)):
                mass[word] += math.exp(min(logprob, 0.0))
    total = sum(mass.values())
    return mass["true"] / total if total else float(verdict[1] == "true")
