"""A client's messages as token ids. Whatever the template makes of them, they are to blame."""

from collections.abc import Callable, Iterable, Sequence

from envfarm.policy.responder import ChatRequest, Refusal
from envfarm.policy.threads import checked, context_full
from envfarm_trainer.preflight import first_line
from envfarm_trainer.source import TokenSource

_SHOWN_CHARS = 300


async def prompt_for(
    source: TokenSource, request: ChatRequest, limit: int, before: Sequence[int] = ()
) -> list[int]:
    """Up to the next sampled token, which a context of `limit` has room for, or `Refusal`.

    If the messages follow a turn, `before` is the context up to its end, and is not in the result.
    """
    messages, tools = checked((request.messages, request.tools), limit)

    def pieces() -> Iterable[list[int]]:
        if before:
            return [source.chat.sequel(before[-1], messages)]
        return source.chat.history(messages, tools)

    # `call` takes whatever is raised for a fault of the engine.
    ids = await source.call(_joined, pieces, limit - len(before))
    if isinstance(ids, Refusal):
        raise ids
    if len(before) + len(ids) >= limit:
        raise context_full(limit)
    return ids


def _joined(pieces: Callable[[], Iterable[list[int]]], room: int) -> list[int] | Refusal:
    ids: list[int] = []
    try:
        for piece in pieces():
            ids += piece
            if len(ids) >= room:
                break
    except Exception as error:
        cause = first_line(error)[:_SHOWN_CHARS]
        return Refusal(f"The model's chat format cannot take this: {cause}", param="messages")
    return ids
