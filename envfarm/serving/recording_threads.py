"""Finds the thread that a request continues. No I/O.

A request continues a thread if it is that thread's last request, the answer to it, and messages
that are not an assistant's. Only the echo of an answer is read leniently, and only in its form.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from envfarm.policy.protocol import Reply
from envfarm.policy.responder import Message, Refusal
from envfarm.policy.threads import Draft, Thread, arguments_of, in_call_order


@dataclass(eq=False)
class Exchange:
    """One answer, and what the agent said to it."""

    number: int
    reply: Reply
    call_ids: list[str]
    """One for each call that is not malformed."""
    heard: list[Message] | None = None


@dataclass(eq=False)
class Strand:
    """A thread, with what it was asked and what it answered."""

    thread: Thread
    opening: Sequence[Message]
    tools: Sequence[dict[str, Any]]
    exchanges: list[Exchange] = field(default_factory=list)
    is_busy: bool = False

    def has_reasoned_as(self, history: "History") -> bool:
        """A client may drop our reasoning, but not change it, nor what it wrote itself."""
        copied = _reasonings(self.opening)
        given = _reasonings(history.messages)
        ours = zip(given[len(copied) :], self.exchanges, strict=True)
        return given[: len(copied)] == copied and all(
            echo in ("", exchange.reply.reasoning.strip()) for echo, exchange in ours
        )


class History:
    """A request's messages, split at the last one that is an assistant's."""

    def __init__(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> None:
        self.messages, self.tools = messages, tools
        # Clients may write ids of their own. They count only by the call that they name.
        self._digest = hashlib.sha256(_line(tools))
        self.said: Message = {}
        self.stem = b""
        """The digest of all up to the end of `said`."""
        self._ids: dict[str, int] = {}
        last = -1
        for place, message in enumerate(messages):
            if message["role"] == "assistant":
                self.said, last = message, place
                self._ids = {id_: number for number, id_ in enumerate(self.call_ids)}
                self._digest.update(_line(_echoed(message)))
                self.stem = self._digest.digest()
            else:
                self._digest.update(_line([message["role"], _text(message), self._place(message)]))
        self._rest = messages[last + 1 :]

    @property
    def digest(self) -> bytes:
        return self._digest.digest()

    @property
    def call_ids(self) -> list[str]:
        return [call.get("id") for call in self.said.get("tool_calls") or ()]

    def stem_after(self, reply: Reply) -> bytes:
        digest = self._digest.copy()
        digest.update(_line(_given(reply)))
        return digest.digest()

    def heard_after(self, exchange: Exchange) -> list[Message]:
        """The last messages, with the ids that we gave the calls."""
        return [
            message
            if (place := self._place(message)) is None
            else message | {"tool_call_id": exchange.call_ids[place]}
            for message in in_call_order(self.said, self._rest)
        ]

    @property
    def awaits_an_answer(self) -> bool:
        return bool(self._rest)

    def _place(self, message: Message) -> int | None:
        return self._ids.get(message.get("tool_call_id", "")) if message["role"] == "tool" else None


class Strands:
    """An episode's threads, in the order of their first answers."""

    def __init__(self) -> None:
        self.all: list[Strand] = []
        self.answers = 0
        self._by_stem: dict[bytes, list[Strand]] = defaultdict(list)
        self._by_gist: dict[bytes, list[Exchange]] = defaultdict(list)

    def continued_by(self, history: History) -> Strand | None:
        found = self._by_stem.get(history.stem, ()) if history.awaits_an_answer else ()
        free = {s.exchanges[-1]: s for s in found if not s.is_busy and s.has_reasoned_as(history)}
        exchange = _likeliest(free, history)
        return free[exchange] if exchange else None

    def add(self, strand: Strand, history: History, draft: Draft) -> None:
        draft.keep()
        if strand.exchanges:
            self._by_stem[history.stem].remove(strand)
            strand.exchanges[-1].heard = history.heard_after(strand.exchanges[-1])
        else:
            self.overhear(history)
            self.all.append(strand)
        given, calls = draft.response.call_ids, _given(draft.whole)[2]
        ids = [*given, *(f"unsent{n}" for n in range(len(given), len(calls)))][: len(calls)]
        exchange = Exchange(self.answers, draft.whole, ids)
        self.answers += 1
        strand.exchanges.append(exchange)
        self._by_stem[history.stem_after(draft.whole)].append(strand)
        for gist in {_gist(_given(reply)) for reply in (draft.whole, draft.response.reply)}:
            self._by_gist[gist].append(exchange)

    def overhear(self, history: History) -> None:
        """A request that continues no thread may still tell what came of an answer."""
        found = self._by_gist.get(_gist(_echoed(history.said)), ()) if history.said else ()
        exchange = _likeliest(found, history)
        if exchange and exchange.heard is None and len(history.call_ids) <= len(exchange.call_ids):
            exchange.heard = history.heard_after(exchange) or None


def _likeliest(exchanges: Iterable[Exchange], history: History) -> Exchange | None:
    """Of answers that read the same, a client that has asked twice goes on with the later."""
    ids = history.call_ids
    return max(exchanges, key=lambda each: (each.call_ids == ids, each.number), default=None)


def _given(reply: Reply) -> list[Any]:
    calls = [[call.tool, _canonical(call.args)] for call in reply.calls if not call.malformed]
    return ["assistant", reply.text.strip(), calls]


def _echoed(message: Message) -> list[Any]:
    return ["assistant", _text(message).strip(), [*map(_call, message.get("tool_calls") or ())]]


def _call(call: dict[str, Any]) -> list[Any]:
    try:
        return [call["function"]["name"], _canonical(arguments_of(call))]
    except ValueError:
        raise Refusal(
            "A tool call's arguments should be one JSON object.", param="messages"
        ) from None


def _canonical(arguments: dict[str, Any]) -> str:
    """JavaScript writes 1.0 back as 1."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    return json.dumps(json.loads(json.dumps(arguments), parse_float=number), sort_keys=True)


def _gist(answer: list[Any]) -> bytes:
    """Its calls, or its text if it has none."""
    return hashlib.sha256(_line(answer[2] or answer[1])).digest()


def _reasonings(messages: Sequence[Message]) -> list[str]:
    said = (message for message in messages if message["role"] == "assistant")
    return [(message.get("reasoning_content") or "").strip() for message in said]


def _text(message: Message) -> str:
    return message.get("content") or ""


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
