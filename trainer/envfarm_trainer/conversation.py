"""One rollout's tokens. A context only grows, and a turn is added to it whole or not at all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from envfarm.episode import Segment
from envfarm.inputs import encodable
from envfarm.policy.protocol import Prompt, Reply
from envfarm.policy.window import Window
from envfarm_trainer.completion import Completion
from envfarm_trainer.source import TokenSource
from envfarm_trainer.tape import Tape

TURN_TOKENS = 1024
# A turn that was cut off is closed before the request, which may take a token or two more.
_CLOSING_TOKENS = 2


@dataclass
class _Context(Tape):
    instruction: str = ""
    called_tools: bool = False


class TokenConversation:
    def __init__(self, source: TokenSource, prompt: Prompt) -> None:
        self._source = source
        self._prompt = prompt
        self._random = Random(prompt.seed)
        self._key = object()
        self._window: Window | None = None
        self._ended: list[Segment] = []
        self._context = _Context(instruction=prompt.task.instruction)

    async def reply(self, results: Sequence[str]) -> Reply:
        context, window = self._context, await self._measured_window()
        role = "tool" if context.called_tools else "user"
        heard = await self._source.call(self._encode, role, results)
        if not (self._ended or context.token_ids):
            window = self._window = window.for_opening(len(heard))
        room = window.turn_room(len(context.token_ids) + len(heard))
        reply = await self._take_turn(heard, room, with_calls=True)
        return replace(reply, out_of_tokens=window.is_full(len(context.token_ids)))

    async def summarise(self) -> Reply:
        assert self._prompt.summary_request
        window = await self._measured_window()
        heard = await self._source.call(self._encode, "user", [self._prompt.summary_request])
        room = window.summary_room(len(self._context.token_ids) + len(heard))
        return await self._take_turn(heard, room, with_calls=False)

    def restart(self, instruction: str) -> None:
        self._ended += self._context.segments(self._source)
        self._context = _Context(instruction=instruction)

    def close(self) -> None:
        self._source.release(self._key)

    def segments(self) -> list[Segment]:
        return self._ended + self._context.segments(self._source)

    async def _take_turn(self, heard: list[int], room: int, with_calls: bool) -> Reply:
        source, context = self._source, self._context
        turn = Completion(
            context=context.token_ids + heard,
            max_tokens=room,
            random=self._random,
            routed=context.routed,
            rollout=self._key,
        )
        await source.complete(turn)
        said = turn.token_ids[:-1] if turn.stopped else turn.token_ids
        reply = await source.call(source.chat.read, said, with_calls)
        context.add(heard, turn)
        context.called_tools = bool(reply.calls)
        return replace(reply, sampled_tokens=len(turn.token_ids))

    async def _measured_window(self) -> Window:
        if self._window is None:
            source, prompt = self._source, self._prompt
            turn_tokens = source.sampling.turn_tokens or TURN_TOKENS
            window = Window(source.context_tokens(prompt.max_tokens), turn_tokens)
            if request := prompt.summary_request:
                asked = await source.call(self._follow, source.chat.end_of_turn, "user", [request])
                window = replace(
                    window,
                    summary_tokens=prompt.summary_tokens,
                    request_tokens=len(asked) + _CLOSING_TOKENS,
                )
            self._window = window
        return self._window

    def _encode(self, role: str, results: Sequence[str]) -> list[int]:
        context, prompt = self._context, self._prompt
        if context.token_ids:
            return self._follow(context.token_ids[-1], role, results)
        said = {"system": prompt.system, "user": context.instruction}
        messages = [{"role": who, "content": encodable(text)} for who, text in said.items() if text]
        return self._source.chat.opening(messages, prompt.tools)

    def _follow(self, last: int, role: str, contents: Sequence[str]) -> list[int]:
        return self._source.chat.continuation(last, role, [*map(encodable, contents)])
