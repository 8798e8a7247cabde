"""Chooses how to run a model, and checks that this gives what a plain forward pass does."""

import logging
from random import Random

import psutil
import torch
from torch import Tensor
from transformers import PreTrainedModel

from envfarm.errors import InputError
from envfarm_trainer.completion import Completion
from envfarm_trainer.decoding import head
from envfarm_trainer.decoding.padded import PaddedDecoder
from envfarm_trainer.decoding.paged import PagedDecoder
from envfarm_trainer.decoding.pages import PAGE_TOKENS
from envfarm_trainer.decoding.protocol import Decoder
from envfarm_trainer.preflight import first_line
from envfarm_trainer.routers import Routers

_log = logging.getLogger("envfarm.sampler")

# In these, tokens meet only in attention, which is causal and at most has a sliding window. A short
# check cannot show that of another family, which may act otherwise after thousands of tokens.
PAGED_FAMILIES = frozenset(
    {
        *("llama", "smollm3", "mistral", "mixtral", "phi3", "gpt_oss", "deepseek_v3"),
        *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "glm4", "glm4_moe"),
        *("gemma", "gemma2", "gemma3_text", "granite", "granitemoe", "olmo2", "olmo3", "olmoe"),
    }
)
# Prefill goes in pieces, which bounds its memory, and the wait of a cancellation or a swap.
_PREFILL_TOKENS = 2048
# The trainer and the VMs need the rest.
_SHARE_OF_FREE_MEMORY = 0.25
# Two turns with a page in common, read to these lengths in pieces, and then a token at a time.
_CHECKED_LENGTHS, _CHECKED_PIECE, _CHECKED_STEPS = (PAGE_TOKENS + 1, PAGE_TOKENS + 4), 20, 3


@torch.inference_mode()
def choose(
    model: PreTrainedModel, name: str, routers: Routers, cache_mib: int | None, for_drafts: bool
) -> Decoder:
    family = model.config.model_type
    vocabulary = range(min(model.config.get_text_config().vocab_size, 256))
    ids = Random(0).choices(vocabulary, k=max(_CHECKED_LENGTHS) + _CHECKED_STEPS)
    refusal = f"model {name}: the sampler cannot run this '{family}' model"
    head.widen(model)
    try:
        plain = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False)
    except Exception as error:
        raise InputError(f"{refusal}: {first_line(error)}") from None
    expected = plain.logits[0]
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.2
    reason = f"'{family}' models are not among its families"
    if family in PAGED_FAMILIES:
        paged = PagedDecoder(model, routers, _PREFILL_TOKENS, _cache_bytes(model.device, cache_mib))
        if not (reason := _fault(paged, ids, expected, tolerance)):
            return paged
        paged.detach()
    if for_drafts:
        raise InputError(f"model {name}: sampling.draft needs the paged cache, but {reason}")
    padded = PaddedDecoder(model, routers, _PREFILL_TOKENS)
    if fault := _fault(padded, ids, expected, tolerance):
        raise InputError(f"{refusal}: {fault}")
    _log.warning("model %s is sampled slowly, without the paged cache: %s", name, reason)
    return padded


def steady_tokens(model: PreTrainedModel, name: str) -> int | None:
    """The length past which LongRoPE turns all earlier keys anew, in every row of a batch."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    tokens: int = rope["original_max_position_embeddings"]
    _log.warning("model %s uses LongRoPE, so its context is limited to %d tokens", name, tokens)
    return tokens


def _cache_bytes(device: torch.device, cache_mib: int | None) -> int:
    if cache_mib:
        return cache_mib << 20
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available
    return int(free * _SHARE_OF_FREE_MEMORY)


def _fault(decoder: Decoder, ids: list[int], expected: Tensor, tolerance: float) -> str:
    decoder.prefill_tokens = _CHECKED_PIECE
    try:
        positions, logits = _decode(decoder, ids)
    except Exception as error:  # A model may refuse in any way.
        return f"its self-check raised {type(error).__name__}: {first_line(error)}"
    finally:
        decoder.prefill_tokens = _PREFILL_TOKENS
        decoder.forget()
    wanted = expected[positions].float()
    errors = (logits.float() - wanted).std(-1) / wanted.std(-1)
    # Rounding may send a token to other experts, so the worst positions do not count.
    if wanted.isfinite().all() and not errors.nan_to_num(1).quantile(0.6) <= tolerance:
        return "in its self-check, cached logits differ from those of a plain pass"
    return ""


def _decode(decoder: Decoder, ids: list[int]) -> tuple[list[int], Tensor]:
    turns = [Completion(ids[:length], _CHECKED_STEPS, Random(0)) for length in _CHECKED_LENGTHS]
    positions, rows = [], []
    while turns := [turn for turn in turns if not turn.done]:
        ready, logits = decoder.advance(turns)
        rows.append(logits)
        for turn in ready:
            positions.append(len(turn.context) + len(turn.token_ids) - 1)
            turn.token_ids.append(ids[positions[-1] + 1])
    return positions, torch.cat(rows)
