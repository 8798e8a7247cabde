"""A client's messages as token ids. Whatever the template makes of them, they are to blame."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

from envfarm.policy.responder import ChatRequest, Refusal
from envfarm.policy.threads import checked, context_full
from envfarm_trainer.preflight import first_line
from envfarm_trainer.source import TokenSource

_SHOWN_CHARS = 300
# Each earlier turn is a pass through the template, in the thread that all other turns wait for.
_PIECES_AT_ONCE, _FEWEST_TOKENS_A_TURN = 32, 32


async def prompt_for(
    source: TokenSource, request: ChatRequest, limit: int, before: Sequence[int] = ()
) -> list[int]:
    """Up to the next sampled token, which a context of `limit` has room for, or `Refusal`.

    If the messages follow a turn, `before` is the context up to its end, and is not in the result.
    """
    messages, tools = checked((request.messages, request.tools), limit)
    if sum(m["role"] == "assistant" for m in messages) > max(limit // _FEWEST_TOKENS_A_TURN, 256):
        raise context_full(limit)

    def encode() -> Iterator[list[int]]:
        if before:
            yield source.chat.sequel(before[-1], messages)
        else:
            yield from source.chat.history(messages, tools)

    pieces, ids, is_whole = encode(), list[int](), False
    while not is_whole:
        outcome = await source.call(_extend, ids, pieces)
        if isinstance(outcome, Refusal):
            raise outcome
        if len(before) + len(ids) >= limit:
            raise context_full(limit)
        is_whole = outcome
    return ids


def _extend(ids: list[int], pieces: Iterator[list[int]]) -> bool | Refusal:
    """Whether that was all. It raises nothing, as `call` would blame the engine."""
    try:
        batch = [*islice(pieces, _PIECES_AT_ONCE)]
    except Exception as error:
        cause = first_line(error)[:_SHOWN_CHARS]
        return Refusal(f"The model's chat format cannot take this: {cause}", param="messages")
    ids += chain.from_iterable(batch)
    return len(batch) < _PIECES_AT_ONCE
