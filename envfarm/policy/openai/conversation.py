"""One episode's messages. A turn is added to them whole or not at all."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

from envfarm.episode import Segment
from envfarm.inputs import encodable
from envfarm.policy.openai.answer import SILENCE, Answer, Message
from envfarm.policy.openai.dialect import Request
from envfarm.policy.openai.served import UNKNOWN_TOKENS, ServedModel
from envfarm.policy.openai.wire import estimate_tokens
from envfarm.policy.protocol import Prompt, Reply
from envfarm.policy.window import NoRoom, Window

_MAX_DENSITY = 4.0
_SILENT: Message = {"role": "assistant", "content": SILENCE}


@dataclass(frozen=True)
class _Turn:
    heard: list[Message]
    said: Message
    prompt_tokens: int
    """The context up to `said`."""
    tokens: int
    """The context with it."""


class ChatConversation:
    def __init__(self, model: ServedModel, prompt: Prompt) -> None:
        self._model = model
        self._prompt = prompt
        self._random = Random(prompt.seed)
        self._instruction = prompt.task.instruction
        self._turns: list[_Turn] = []
        self._density = 1.0
        """The server's count over the estimate, for the last prompt."""
        self._tools_tokens = estimate_tokens(prompt.tools)
        self._opening_tokens = self._tools_tokens + self._estimate(self._opening())
        """Of the first context. An estimate, until the server has taken it."""
        self._has_opened = False
        self._has_reasoned = False

    async def reply(self, results: Sequence[str]) -> Reply:
        heard = self._results(results) if self._turns else self._opening()
        before = self._turns[-1].tokens if self._turns else self._tools_tokens
        used = before + self._estimate(heard)
        request = self._request([*_messages(self._turns), *heard])
        answer = await self._model.ask(request, used, lambda: self._turn_room(used))
        self._learn_from(answer, request)
        used = answer.prompt_tokens or used
        if not self._has_opened:
            self._opening_tokens, self._has_opened = used, True
            self._tools_tokens = max(used - self._estimate(heard), 0)
            self._turn_room(used)  # Raises if the server's count does not fit.
        # Reasoning that the server keeps to itself is sampled, but takes no room afterwards.
        kept = min(answer.reply.sampled_tokens, 2 * self._estimate(answer.message))
        self._turns.append(_Turn(heard, answer.message, used, used + kept))
        return replace(answer.reply, out_of_tokens=self._window().is_full(used + kept))

    async def summarise(self) -> Reply:
        """If the context proved smaller than was planned for, the oldest turns are left out."""
        skipped = 0
        while skipped < len(self._turns):
            with suppress(NoRoom):
                return await self._summarise_without(skipped)
            skipped = skipped * 2 or 1
        return await self._summarise_without(len(self._turns))

    def restart(self, instruction: str) -> None:
        self._instruction, self._turns = instruction, []

    def close(self) -> None:
        self._turns = []

    def segments(self) -> list[Segment]:
        return []

    async def _summarise_without(self, skipped: int) -> Reply:
        first, kept = self._turns[0], self._turns[skipped:]
        *middle, last = _messages(kept)[len(kept[0].heard) :] if kept else [_SILENT]
        asking = _message("user", self._prompt.summary_request or "")
        used = first.prompt_tokens + self._estimate(asking)
        if kept:
            used += kept[-1].tokens - kept[0].prompt_tokens
        request = self._request([*first.heard, *middle, _calls_as_text(last), asking])
        request["tool_choice"] = "none"
        answer = await self._model.ask(request, used, lambda: self._summary_room(used))
        return replace(answer.reply, calls=())

    def _turn_room(self, used: int) -> int:
        window = self._window()
        if not self._has_opened and window.tokens * 3 // 4 < used < window.tokens * 2:
            # An opening that does not fit is an error, so a near thing is the server's to count.
            used //= 2
        return window.turn_room(used)

    def _summary_room(self, used: int) -> int:
        """Only the server's own context bounds it, so that no low estimate costs the summary."""
        wanted, room = self._window().summary_room(0), self._context_tokens - used
        if room <= wanted // 2:
            raise NoRoom(f"{used} tokens leave no room for a summary")
        return min(room, wanted + self._model.turn_tokens * self._has_reasoned)

    def _window(self) -> Window:
        prompt, model = self._prompt, self._model
        window = Window(min(prompt.max_tokens, self._context_tokens), model.turn_tokens)
        if request := prompt.summary_request:
            asking = self._estimate(_message("user", request))
            window = replace(window, summary_tokens=prompt.summary_tokens, request_tokens=asking)
        return window.for_opening(self._opening_tokens)

    @property
    def _context_tokens(self) -> int:
        """Only the server may refuse an opening: behind a router, sizes differ by request."""
        named = self._model.context_tokens
        return named if named > self._opening_tokens else UNKNOWN_TOKENS

    def _opening(self) -> list[Message]:
        system = [_message("system", self._prompt.system)] if self._prompt.system else []
        return [*system, _message("user", self._instruction)]

    def _results(self, results: Sequence[str]) -> list[Message]:
        if not (calls := self._turns[-1].said.get("tool_calls")):
            return [_message("user", "\n".join(results))]
        return [
            _message("tool", result or "(no output)") | {"tool_call_id": call["id"]}
            for call, result in zip(calls, results, strict=True)
        ]

    def _request(self, messages: list[Message]) -> Request:
        seed = self._random.getrandbits(31)
        return {"messages": messages, "tools": list(self._prompt.tools), "seed": seed}

    def _learn_from(self, answer: Answer, request: Request) -> None:
        self._has_reasoned |= answer.has_reasoned
        if not answer.prompt_tokens:
            return
        density = answer.prompt_tokens / estimate_tokens(request)
        self._density = min(max(density, 1.0), _MAX_DENSITY)
        if density < 1 / _MAX_DENSITY and not (self._turns or answer.reply.calls):
            self._model.warn_once(
                "the server counts too few tokens to have shown the model its tools;"
                " check its chat template and the size of its context"
            )

    def _estimate(self, value: object) -> int:
        return round(estimate_tokens(value) * self._density)


def _message(role: str, text: str) -> Message:
    return {"role": role, "content": encodable(text)}


def _messages(turns: Sequence[_Turn]) -> list[Message]:
    return [message for turn in turns for message in (*turn.heard, turn.said)]


def _calls_as_text(said: Message) -> Message:
    """Servers refuse calls that have no results, and some a user's message after results."""
    rest = {key: value for key, value in said.items() if key != "tool_calls"}
    functions = (call["function"] for call in said.get("tool_calls", ()))
    lines = [f"I called {each['name']} with {each['arguments']}" for each in functions]
    return rest | {"content": "\n".join(filter(None, [said["content"], *lines]))}
