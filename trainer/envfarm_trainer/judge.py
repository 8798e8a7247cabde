"""`hf:NAME_OR_DIR` as a model that graders can ask. It runs in this process, in its own thread."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from envfarm.config import ModelConfig, Sampling
from envfarm.errors import InputError, ModelError, PolicyError
from envfarm.policy.chat import Completion, PromptTooLong, ReplyCutOff, Usage
from envfarm_trainer import preflight
from envfarm_trainer.sampler import Sampler
from envfarm_trainer.thread import LAYER_SECONDS, WorkerThread

if TYPE_CHECKING:
    from envfarm_trainer.guided import Answer, GuidedEngine

_DEFAULT_MAX_TOKENS = 8192


class HfJudge:
    def __init__(self, argument: str, config: ModelConfig) -> None:
        try:
            preflight.require_train_extra()
            self._model = preflight.locate_model(argument)
        except InputError as error:
            raise InputError(f"spec: {error}") from None
        self._max_tokens = config.max_tokens or _DEFAULT_MAX_TOKENS
        self._sampling = Sampling(
            turn_tokens=self._max_tokens,
            batch_size=config.concurrency,
            device=config.device,
            threads=config.threads,
        )
        self._thread: WorkerThread | None = None
        self._sampler: Sampler | None = None
        self.usage = Usage()

    async def open(self) -> None:
        self._thread = WorkerThread("judge")
        self._engine = await self._thread.run(self._load_engine)
        self._sampler = Sampler(self._engine, self._thread, self._sampling)

    async def close(self) -> None:
        sampler, thread = self._sampler, self._thread
        self._sampler = self._thread = None
        if sampler:
            await sampler.close()
        if thread:
            await thread.close(LAYER_SECONDS if sampler else 0)

    async def complete(
        self,
        messages: Sequence[Mapping[str, str]],
        *,
        schema: Mapping[str, Any] | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        logprobs: bool = False,
        prediction: str = "",
    ) -> Completion:
        if (sampler := self._sampler) is None:
            raise ModelError("it is not open")
        self.usage.requests += 1
        try:
            answer = await sampler.call(
                self._engine.begin, messages, schema, temperature, seed, prediction
            )
            if not answer.done:
                await sampler.complete(answer)
                self.usage.prompt_tokens += len(answer.context)
                self.usage.completion_tokens += len(answer.token_ids)
            self._require_whole(answer)
            return await sampler.call(self._engine.read, answer, logprobs)
        except PolicyError as error:
            raise ModelError(str(error)) from error

    def _require_whole(self, answer: "Answer") -> None:
        if answer.fault:
            raise ModelError(f"cannot follow the schema: {answer.fault}")
        if answer.stopped:
            return
        if answer.max_tokens < self._max_tokens:
            raise PromptTooLong(f"{len(answer.context)} tokens of prompt leave no room for a reply")
        raise ReplyCutOff("its reply was cut off; raise max_tokens")

    def _load_engine(self) -> "GuidedEngine":
        from envfarm_trainer.guided import (
            GuidedEngine,
        )  # Seconds of work, so not on the event loop.

        return GuidedEngine(self._model, self._sampling)
