"""SGLang's native API."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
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
from envfarm_trainer.remote.faults import Garbled, Unfit
from envfarm_trainer.remote.link import ReplyT

_IS_IT = "is it SGLang?"

# The log-prob, which is null if it is not finite, the token, and the token's text.
_Entry = tuple[float | None, int, str | None]


class _ServerInfo(Wire):
    model_path: str
    max_req_input_len: int = Field(gt=1)


class _ModelInfo(Wire):
    weight_version: str | None = None


class _Finish(Wire):
    type: Literal["stop", "length", "abort"]


class _Meta(Wire):
    finish_reason: _Finish
    output_token_logprobs: list[_Entry] = Field(default_factory=list)
    output_top_logprobs: list[list[_Entry] | None] = Field(default_factory=list)
    routed_experts: bytes | None = None
    weight_version: str | None = None
    weight_versions: list[Span] = Field(default_factory=list)


class _Generated(Wire):
    output_ids: list[int]
    meta_info: _Meta


class Sglang(Dialect):
    # /health generates a token, so it fails while the engine is paused.
    HEALTH = "/model_info"
    MAX_TEMPERATURE = float("inf")
    FOR_LOGPROBS = "launch SGLang without SGLANG_RETURN_ORIGINAL_LOGPROB"
    FOR_UPDATES = "give the URL of an SGLang worker, not of a router, with no separate admin key"

    async def facts(self) -> Facts:
        info = await self._info("server_info", _ServerInfo)
        # This is a few tokens under its context, and lower still if its KV cache is small.
        return Facts(info.model_path, info.max_req_input_len)

    async def label(self) -> str:
        info = await self._info("model_info", _ModelInfo)
        return info.weight_version or ""

    async def pause(self) -> None:
        await self._command("/pause_generation", mode="abort")

    async def load(self, folder: Path, label: str) -> None:
        # An update that fails may have changed weights, and would leave the label as it was.
        await self._command("/update_weight_version", new_version=f"{label}-loading")
        await self._command(
            "/update_weights_from_disk",
            model_path=str(folder),
            weight_version=label,
            flush_cache=True,
        )

    async def resume(self) -> None:
        await self._command("/continue_generation")

    async def _info(self, name: str, reply: type[ReplyT]) -> ReplyT:
        with suppress(Unfit):
            return await patiently(self.link.get, f"/{name}", reply, _IS_IT)
        # Earlier releases have only this path, which later ones deprecate.
        return await patiently(self.link.get, f"/get_{name}", reply, _IS_IT)

    async def _generate(self, ask: Ask, salt: str) -> Sample:
        settings = {
            "max_new_tokens": ask.max_tokens,
            "temperature": ask.temperature,
            "top_p": ask.top_p,
            "sampling_seed": ask.seed,
            "stop_token_ids": sorted(ask.stops),
            "ignore_eos": not ask.stops,
            "no_stop_trim": True,
            "min_new_tokens": 0,
            "top_k": -1,
        }
        body = {
            "input_ids": ask.prompt,
            "sampling_params": UNSHAPED | settings,
            "return_logprob": True,
            "top_logprobs_num": ask.alternatives,
            "cache_salt": salt,
        }
        if ask.routing:
            body |= {"return_routed_experts": True, "routed_experts_start_len": ask.routed}
        reply = await self.link.post("/generate", body, _Generated, _IS_IT, ask.max_bytes)
        meta = reply.meta_info
        if [token for _, token, _ in meta.output_token_logprobs] != reply.output_ids:
            raise Garbled(self.link.say("sent log-probs for other tokens than it sampled"))
        packed = meta.routed_experts
        if packed and len(packed) % 4:
            raise Garbled(self.link.say("sent routed experts that are no array"))
        labels = {meta.weight_version or "", *(span.version for span in meta.weight_versions)}
        return Sample(
            token_ids=reply.output_ids,
            logprobs=_logprobs(meta.output_token_logprobs),
            aborted=meta.finish_reason.type == "abort",
            labels=labels - {""},
            likeliest=_logprobs([e for first in meta.output_top_logprobs[:1] for e in first or []]),
            experts=np.frombuffer(packed, "<i4") if packed else None,
        )


def _logprobs(entries: list[_Entry]) -> list[float]:
    return [-np.inf if logprob is None else logprob for logprob, _, _ in entries]
