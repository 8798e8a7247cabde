"""What a turn may ask of its own sampling. Training asks for none of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from envfarm_trainer.completion import Completion

# A nucleus is nearly always among so few, which are far quicker to find than to sort all.
_LIKELY_NUCLEUS = 256
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def tempered(logits: Tensor, turns: Sequence[Completion], default: float) -> Tensor:
    each = [default if turn.temperature is None else turn.temperature or 1.0 for turn in turns]
    if len(set(each)) == 1:
        return logits / each[0]
    return torch.stack([row / temperature for row, temperature in zip(logits, each, strict=True)])


def is_narrowed(turn: Completion) -> bool:
    return turn.temperature == 0 or turn.top_p < 1 or turn.matcher is not None


def narrowed(logprobs: Tensor, turn: Completion) -> Tensor:
    """Each token's chance, up to a factor."""
    scores = logprobs.double()
    if turn.matcher:
        # A model may have more outputs than its tokenizer has tokens, or fewer.
        bias = turn.matcher.compute_logit_bias()[: len(scores)].ljust(len(scores), b"\0")
        barred = torch.frombuffer(bytearray(bias), dtype=torch.uint8).to(scores.device) == 0
        scores = scores.clamp(min=-1e30).masked_fill(barred, -torch.inf)
    if turn.temperature == 0:
        return torch.zeros_like(scores).index_fill(0, scores.argmax(), 1)
    chances = scores.softmax(-1)
    return _nucleus(chances, turn.top_p) if turn.top_p < 1 else chances


def likeliest(logprobs: Tensor, turn: Completion) -> list[tuple[int, float]]:
    values, tokens = logprobs.topk(turn.alternatives)
    return list(zip(tokens.tolist(), values.clamp(min=_LEAST_LOGPROB).tolist(), strict=True))


def _nucleus(chances: Tensor, top_p: float) -> Tensor:
    values, tokens = chances.topk(min(_LIKELY_NUCLEUS, len(chances)))
    if values.sum() < top_p:
        values, tokens = chances.sort(descending=True)
    kept = values.cumsum(0) - values < top_p
    return torch.zeros_like(chances).scatter(0, tokens, values * kept)
