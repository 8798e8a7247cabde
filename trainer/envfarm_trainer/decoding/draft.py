"""A small model that guesses a larger one's next tokens, on a paged cache of its own."""

import sys
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from envfarm.config import Sampling
from envfarm.errors import InputError
from envfarm_trainer import models, preflight
from envfarm_trainer.completion import Completion
from envfarm_trainer.decoding.choice import choose, steady_tokens
from envfarm_trainer.decoding.scheduler import length
from envfarm_trainer.routers import Routers

_LONGEST_REST = 64


@dataclass
class _Pace:
    """Guesses shorten as they fail, and after wholly wrong ones the model rests ever longer."""

    tokens: int
    rest: int = 0
    resumes_at: int = 0
    guessed_at: int = 0

    def wanted(self, said: int) -> int:
        if self.guessed_at:
            right, self.guessed_at = said - self.guessed_at - 1, 0
            self.tokens = right + 2 if right else 1
            self.resumes_at = said if right else said + self.rest
            self.rest = 0 if right else min(2 * self.rest + 1, _LONGEST_REST)
        return self.tokens if said >= self.resumes_at else 0


def locate(name: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """Refuses a draft model whose token ids mean something else, before any weights are loaded."""
    try:
        name = preflight.locate_model(name)
        theirs, ours = models.load_tokenizer(name).get_vocab(), tokenizer.get_vocab()
    except InputError as error:
        raise InputError(f"sampling.draft: {error}") from None
    if odd := theirs.items() ^ ours.items():
        raise InputError(
            f"sampling.draft: {name} needs the policy's tokenizer,"
            f" but they differ at token {min(id_ for _, id_ in odd)}"
        )
    return name


class DraftModel:
    def __init__(self, name: str, target: PreTrainedModel, sampling: Sampling) -> None:
        try:
            self.model = models.load_model(name, target.device, target.dtype)
        except InputError as error:
            raise InputError(f"sampling.draft: {error}") from None
        # Models of one family pad their vocabulary to different sizes.
        vocabulary = target.config.get_text_config().vocab_size
        self.model.resize_token_embeddings(vocabulary, mean_resizing=False)
        routers = Routers(self.model)
        self.decoder = choose(self.model, name, routers, sampling.cache_mib, for_drafts=True)
        steady = steady_tokens(self.model, name)
        self._context_tokens = models.context_tokens(self.model, steady or sys.maxsize)
        self._most = sampling.draft_tokens
        self._paces: WeakKeyDictionary[Completion, _Pace] = WeakKeyDictionary()

    def guess(
        self,
        most: Mapping[Completion, int],
        sample: Callable[[Tensor, Sequence[Completion]], None],
    ) -> None:
        """Gives each turn a guess of at most that many tokens, or none while it reads a context."""
        twins = {
            turn: _twin(turn, tokens)
            for turn, limit in most.items()
            if (tokens := min(limit, self._wanted(turn))) > 0
        }
        going = list(twins.values())
        while going:
            ready, logits = self.decoder.advance(going)
            if ready:
                sample(logits.nan_to_num(0, 0, 0), ready)  # A broken draft must fail no turn.
            going = [twin for twin in ready if not twin.done]
        for turn, twin in twins.items():
            turn.guess = twin.token_ids
            self._paces[turn].guessed_at = len(turn.token_ids) if turn.guess else 0

    def _wanted(self, turn: Completion) -> int:
        if turn.rollout is None:  # Its cache would not be kept from one guess to the next.
            return 0
        pace = self._paces.setdefault(turn, _Pace(self._most))
        room = self._context_tokens - length(turn)
        return min(pace.wanted(len(turn.token_ids)), self._most, room)


def _twin(turn: Completion, tokens: int) -> Completion:
    """It makes the draws that the turn will make, so models that agree pick the same tokens."""
    return Completion(
        turn.context + turn.token_ids,
        tokens,
        copy(turn.random),
        routed=length(turn),
        rollout=turn.rollout,
        temperature=turn.temperature,
        top_p=turn.top_p,
        matcher=turn.matcher and turn.matcher.deep_copy(),
    )
