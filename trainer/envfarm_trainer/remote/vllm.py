"""vLLM's API: its token-in, token-out endpoint, and the controls of its development mode."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from envfarm_trainer.remote.dialect import (
    UNSHAPED,
    Ask,
    Dialect,
    Facts,
    Sample,
    Span,
    Wire,
    patiently,
)
from envfarm_trainer.remote.faults import Garbled

_FOR_TOKENS = "launch vLLM with --enable-scale-out"


class _Card(Wire):
    root: str
    max_model_len: int = Field(gt=1)


class _Models(Wire):
    data: list[_Card] = Field(min_length=1)


class _WeightInfo(Wire):
    weight_version: str


class _Candidate(Wire):
    token_id: int | None = None
    """Earlier releases have the OpenAI shape, with a name in its place."""
    logprob: float


class _Position(_Candidate):
    top_logprobs: list[_Candidate] = Field(default_factory=list)


class _Logprobs(Wire):
    content: list[_Position] | None = None


class _Choice(Wire):
    finish_reason: Literal["stop", "length", "abort"]
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    routed_experts: bytes | None = None
    weight_versions: list[Span] | None = None


class _Generated(Wire):
    choices: tuple[_Choice]


class Vllm(Dialect):
    HEALTH = "/health"
    MAX_TEMPERATURE = 2.0
    FOR_LOGPROBS = "launch vLLM with --logprobs-mode processed_logprobs"
    FOR_UPDATES = "launch vLLM with VLLM_SERVER_DEV_MODE=1 in its environment"

    async def facts(self) -> Facts:
        card = (await patiently(self.link.get, "/v1/models", _Models, "is it vLLM?")).data[0]
        return Facts(card.root, card.max_model_len)

    async def label(self) -> str:
        info = await patiently(self.link.get, "/weight_info", _WeightInfo, self.FOR_UPDATES)
        return info.weight_version

    async def pause(self) -> None:
        await self._command("/pause?mode=abort&clear_cache=true")

    async def load(self, folder: Path, label: str) -> None:
        # The label goes first, so that half-loaded weights never pass as the ones of the launch.
        await self._command("/update_weight_version", new_version=label)
        arguments = {"weights_path": str(folder)}
        await self._command("/collective_rpc", method="reload_weights", kwargs=arguments)

    async def resume(self) -> None:
        await self._command("/resume")

    async def _generate(self, ask: Ask, salt: str) -> Sample:
        settings = {
            "max_tokens": ask.max_tokens,
            "temperature": ask.temperature,
            "top_p": ask.top_p,
            "seed": ask.seed,
            "stop_token_ids": sorted(ask.stops),
            "ignore_eos": not ask.stops,
            "logprobs": ask.alternatives,
            "detokenize": False,
            "routed_experts_prompt_start": ask.routed if ask.routing else len(ask.prompt) - 1,
            "top_k": 0,
        }
        body = {"token_ids": ask.prompt, "sampling_params": UNSHAPED | settings, "cache_salt": salt}
        path = "/inference/v1/generate"
        [choice] = (
            await self.link.post(path, body, _Generated, _FOR_TOKENS, ask.max_bytes)
        ).choices
        tokens = choice.token_ids or []
        positions = (choice.logprobs and choice.logprobs.content) or []
        if len(positions) != len(tokens) or any(
            at.token_id not in (None, token) for at, token in zip(positions, tokens, strict=True)
        ):
            raise Garbled(self.link.say("sent log-probs for other tokens than it sampled"))
        return Sample(
            token_ids=tokens,
            logprobs=[position.logprob for position in positions],
            aborted=choice.finish_reason == "abort",
            labels={span.version for span in choice.weight_versions or []},
            likeliest=[each.logprob for at in positions[:1] for each in at.top_logprobs],
            experts=self._array(choice.routed_experts) if ask.routing else None,
        )

    def _array(self, npy: bytes | None) -> NDArray[Any] | None:
        if not npy:
            return None
        with suppress(Exception):  # The parser of the header has no one kind of error.
            array = np.lib.format.read_array(io.BytesIO(npy), allow_pickle=False)
            if np.issubdtype(array.dtype, np.integer):
                return array
        raise Garbled(self.link.say("sent routed experts that are no array"))
