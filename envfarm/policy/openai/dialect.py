"""Learns which optional parameters a model rejects, as no server lists them.

OpenAI's reasoning models, for one, take no `temperature`, `logprobs` or `max_tokens`.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from envfarm.policy.openai.complaint import Complaint

Request = dict[str, Any]


def _without(keys: set[str], request: Request) -> Request:
    return {key: value for key, value in request.items() if key not in keys}


def _rename_max_tokens(request: Request) -> Request:
    # The old name goes first: a server that knows only that one would silently ignore the new.
    renamed = {"max_tokens": "max_completion_tokens"}
    return {renamed.get(key, key): value for key, value in request.items()}


def _without_max_length(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_max_length(item) for item in value]
    if isinstance(value, dict):
        return {
            key: _without_max_length(item)
            for key, item in value.items()
            if not (key == "maxLength" and isinstance(item, int))
        }
    return value


def _without_reasoning(request: Request) -> Request:
    unwanted = {"reasoning_content", "reasoning", "reasoning_details"}
    return request | {"messages": [_without(unwanted, said) for said in request["messages"]]}


_CONCESSIONS: dict[str, Callable[[Request], Request]] = {
    "max_completion_tokens": _rename_max_tokens,
    "temperature": partial(_without, {"temperature"}),
    "seed": partial(_without, {"seed"}),
    "logprobs": partial(_without, {"logprobs", "top_logprobs"}),
    "maxLength": _without_max_length,
    "tool_choice": partial(_without, {"tool_choice"}),
    "parallel_tool_calls": partial(_without, {"parallel_tool_calls"}),
    "stop": partial(_without, {"stop"}),
    "prediction": partial(_without, {"prediction"}),
    "reasoning": _without_reasoning,
}


def concede(request: Request, concessions: Iterable[str]) -> Request:
    for name in concessions:
        request = _CONCESSIONS[name](request)
    return request


def concession_for(complaint: Complaint, request: Request) -> str | None:
    """The first change to the request that the complaint names."""
    if complaint.status not in (400, 403, 422) or complaint.is_about_the_text:
        return None
    named = re.findall("|".join(_CONCESSIONS), complaint.message)
    return next((name for name in named if concede(request, [name]) != request), None)


def lasting(concessions: set[str], request: Request) -> set[str]:
    """Without those that change what is sampled, if an error may have quoted them from a guest."""
    weighty = concessions & {"temperature", "seed", "tool_choice"}
    return concessions - {name for name in weighty if name in str([*request.values()])}
