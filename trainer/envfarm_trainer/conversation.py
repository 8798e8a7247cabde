"""One rollout's tokens. They only grow, and a turn is added whole or not at all."""

from collections.abc import Sequence
from random import Random

from envfarm.episode import Routes, Segment
from envfarm.errors import PolicyError
from envfarm.policy.protocol import Prompt, Reply
from envfarm_trainer import toolcalls
from envfarm_trainer.completion import Completion
from envfarm_trainer.sampler import Sampler


class HfConversation:
    def __init__(self, sampler: Sampler, prompt: Prompt) -> None:
        self._sampler = sampler
        self._chat = sampler.engine.chat
        self._prompt = prompt
        self._max_tokens = sampler.engine.context_tokens(at_most=prompt.max_tokens)
        self._random = Random(prompt.seed)
        self._called_tools = False
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._routes = bytearray()

    async def reply(self, results: Sequence[str]) -> Reply:
        heard = await self._sampler.call(self._encode, results)
        room = self._max_tokens - len(self._token_ids) - len(heard)
        if room <= 0 and not self._token_ids:
            # The model has done nothing yet, so this must not be scored.
            limit = f"limits.tokens or the model's context ({self._max_tokens})"
            raise PolicyError(f"the prompt of {len(heard)} tokens leaves no room under {limit}")
        if room <= 0:
            return Reply(out_of_tokens=True)
        turn = Completion(
            context=self._token_ids + heard,
            max_tokens=min(room, self._sampler.sampling.turn_tokens),
            random=self._random,
            routed=max(len(self._token_ids) - 1, 0),
        )
        await self._sampler.complete(turn)
        said = turn.token_ids[:-1] if turn.stopped else turn.token_ids
        text, calls = toolcalls.parse(await self._sampler.call(self._chat.decode, said))
        self._called_tools = bool(calls)
        self._token_ids += heard + turn.token_ids
        self._logprobs += [0.0] * len(heard) + turn.logprobs
        self._versions += [-1] * len(heard) + turn.versions
        self._routes += turn.routes
        return Reply(text, calls, len(turn.token_ids), out_of_tokens=len(turn.token_ids) == room)

    def segments(self) -> list[Segment]:
        if not self._token_ids:
            return []
        segment = Segment(
            token_ids=self._token_ids,
            loss_mask=[version >= 0 for version in self._versions],
            logprobs=self._logprobs,
            versions=self._versions,
            temperature=self._sampler.sampling.temperature,
            routes=self._packed_routes(),
        )
        return [segment]

    def _encode(self, results: Sequence[str]) -> list[int]:
        if not self._token_ids:
            system = [_message("system", self._prompt.system)] if self._prompt.system else []
            request = _message("user", self._prompt.task.instruction)
            return self._chat.opening([*system, request], self._prompt.tools)
        role = "tool" if self._called_tools else "user"
        ids = self._chat.follow_up([_message(role, result) for result in results])
        closed = self._token_ids[-1] == self._chat.end_of_turn
        return ids if closed else [self._chat.end_of_turn, *ids]

    def _packed_routes(self) -> Routes | None:
        if not (layers := self._sampler.engine.routed_layers):
            return None
        top_k = len(self._routes) // (2 * layers * (len(self._token_ids) - 1))
        return Routes(layers=layers, top_k=top_k, data=bytes(self._routes))


def _message(role: str, content: str) -> dict[str, str]:
    # A tokenizer raises on a lone surrogate, and an engine failure would let a rollout go unscored.
    return {"role": role, "content": content.encode(errors="replace").decode()}
