"""An agent's exchanges as an episode's turns and contexts: a context for each thread."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from envfarm.episode import Context, ToolCall, Turn
from envfarm.policy.responder import Message
from envfarm.serving.recording_threads import Exchange, Strand


def turns_of(strands: Sequence[Strand]) -> Iterator[Turn]:
    """Thread by thread, so that they line up with the Segments' runs of sampled tokens."""
    for strand in strands:
        offered = {tool["function"]["name"] for tool in strand.tools}
        yield from (_turn(exchange, offered) for exchange in strand.exchanges)


def contexts_of(strands: Sequence[Strand]) -> Iterator[Context]:
    firsts = accumulate((len(strand.exchanges) for strand in strands), initial=0)
    for strand, first_turn in zip(strands, firsts, strict=False):
        opening = [*map(_shown, strand.opening)]
        has_system = opening[0]["role"] == "system" and opening[0]["content"]
        system = opening.pop(0)["content"] if has_system else ""
        yield Context(first_turn=first_turn, system=system, tools=[*strand.tools], opening=opening)


def _turn(exchange: Exchange, offered: set[str]) -> Turn:
    reply, heard = exchange.reply, [*map(_shown, exchange.heard or ())]
    outputs: dict[str, Message] = {}
    others: list[Message] = []
    known = set(exchange.call_ids)
    for message in heard:
        if (id_ := message.get("tool_call_id", "")) in known and id_ not in outputs:
            outputs[id_] = message
        else:
            others.append(message)
    ids, calls = iter(exchange.call_ids), []
    for call in reply.calls:
        output = None if call.malformed else outputs.get(next(ids))
        calls.append(
            ToolCall(
                tool=call.tool,
                args=call.args,
                output=output["content"] if output else "",
                failed=bool(call.malformed) or call.tool not in offered,
                malformed=bool(call.malformed),
                answered_by="agent" if output else None,
            )
        )
    feedback = "\n\n".join(message["content"] for message in others) or None
    usual = [*outputs.values(), *([{"role": "user", "content": feedback}] if feedback else [])]
    return Turn(
        text=reply.text,
        reasoning=reply.reasoning,
        sampled_tokens=reply.sampled_tokens,
        tool_calls=calls,
        feedback=feedback,
        request=exchange.number,
        heard=None if heard == usual else _by_place(heard, exchange),
    )


def _by_place(heard: list[Message], exchange: Exchange) -> list[Message]:
    """A turn keeps no ids, so an output names its call by the place in `tool_calls`."""
    made = (place for place, call in enumerate(exchange.reply.calls) if not call.malformed)
    places = dict(zip(exchange.call_ids, made, strict=True))
    return [
        {"role": "tool", "content": message["content"], "call": places[message["tool_call_id"]]}
        if message.get("tool_call_id") in places
        else message
        for message in heard
    ]


def _shown(message: Message) -> Message:
    """Only what a model is shown of it."""
    keys = {"assistant": ("reasoning_content", "tool_calls"), "tool": ("tool_call_id",)}
    more: dict[str, Any] = {k: message[k] for k in keys.get(message["role"], ()) if message.get(k)}
    if calls := more.get("tool_calls"):
        more["tool_calls"] = [*map(_with_arguments, calls)]
    return {"role": message["role"], "content": message.get("content") or "", **more}


def _with_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Clients send nothing for a call with none."""
    function = call["function"]
    return call | {"function": function | {"arguments": function.get("arguments") or "{}"}}
