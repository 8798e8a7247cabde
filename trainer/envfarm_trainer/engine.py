"""A model that samples: each step is one forward pass, and a token for each turn that is ready.

A turn with a guess gets more tokens from the same pass, for as long as the guess was right.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from math import isfinite

import torch
from torch import Tensor

from envfarm.config import Sampling
from envfarm_trainer import models
from envfarm_trainer.chat import ChatFormat
from envfarm_trainer.completion import Completion
from envfarm_trainer.decoding import draft, shaping
from envfarm_trainer.decoding.choice import choose, steady_tokens
from envfarm_trainer.decoding.paged import PagedDecoder
from envfarm_trainer.routers import Routers
from envfarm_trainer.weights import Staged, Weights

# For all turns of a pass together. Each takes a row of logits, and the other turns wait for it.
_GUESSED_TOKENS = 256


class Engine:
    """A model with its chat format. Only `shut_down` and `weights.stage` suit other threads."""

    def __init__(self, name: str, sampling: Sampling) -> None:
        device = models.prepare(sampling.device, sampling.threads)
        self._tokenizer = models.load_tokenizer(name)
        self.chat = ChatFormat(self._tokenizer, name, sampling)
        draft_name = sampling.draft and draft.locate(sampling.draft, self._tokenizer)
        dtype = "float32" if sampling.dtype == "auto" and device.type != "cuda" else sampling.dtype
        self._model = models.load_model(name, device, dtype)
        self.dtype = str(self._model.dtype).removeprefix("torch.")
        routers = Routers(self._model)
        self._decoder = choose(self._model, name, routers, sampling.cache_mib, bool(draft_name))
        self._draft = draft.DraftModel(draft_name, self._model, sampling) if draft_name else None
        self._decoders = [self._decoder, *([self._draft.decoder] if self._draft else [])]
        self._steady_tokens = steady_tokens(self._model, name)
        self._temperature = sampling.temperature
        ends = self._model.generation_config.eos_token_id
        self._stops = {*self.chat.stops, *(ends if isinstance(ends, list) else [ends])}
        self.weights = Weights(self._model)
        self._version = 0
        self.routed_layers = len(routers)
        self.vocabulary: int = self._model.config.get_text_config().vocab_size
        self._shut_down = False
        self.before_layer: Callable[[], None] = lambda: None
        """It may block, to hold a pass where it is."""
        for model in [self._model, *([self._draft.model] if self._draft else [])]:
            stops = models.layers(model)
            if sampling.yield_to:  # One layer of a long pass would keep a server's traffic waiting.
                stops += [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
            for module in stops:
                module.register_forward_pre_hook(self._enter_layer)

    def shut_down(self) -> None:
        """Ends a running step at its next layer, as Python aborts if it exits during one."""
        self._shut_down = True

    def _enter_layer(self, *_: object) -> None:
        self.before_layer()
        if self._shut_down:
            raise RuntimeError("the engine is shut down")

    def context_tokens(self, at_most: int) -> int:
        return models.context_tokens(self._model, min(at_most, self._steady_tokens or at_most))

    def swap(self, staged: Staged) -> None:
        self.weights.swap(staged)
        self._version = staged.version
        if staged.tensors:
            self._decoder.forget()

    @torch.inference_mode()
    def step(self, completions: Sequence[Completion], released: Iterable[Hashable] = ()) -> None:
        """Takes the unfinished turns in order of arrival, and the rollouts that have ended."""
        try:
            for rollout in released:
                for decoder in self._decoders:
                    decoder.release(rollout)
            if isinstance(self._decoder, PagedDecoder):
                self._guess(completions)
            ready, logits = self._decoder.advance(completions)
            if len(logits) > len(ready):
                self._verify(logits, ready)
            elif ready:
                self._sample(logits, ready)
        except Exception:
            for decoder in self._decoders:
                decoder.forget()
            raise

    def _guess(self, completions: Sequence[Completion]) -> None:
        """No first token waits for a guess. A turn that sat a pass out still has its last one."""
        turns = [t for t in completions if (self._draft or t.prediction) and t.token_ids]
        for_draft = {}
        for turn in (turn for turn in turns if not turn.guess):
            most = min(_GUESSED_TOKENS // len(turns), turn.max_tokens - len(turn.token_ids) - 1)
            if turn.prediction:
                turn.guess = turn.prediction.guess(turn.token_ids, most)
            else:
                for_draft[turn] = most
        if self._draft:
            self._draft.guess(for_draft, self._sample)

    def _verify(self, logits: Tensor, completions: list[Completion]) -> None:
        """Samples as if there were no guess, which only decides whether the next row is of use.

        So each token comes from the same distribution, by the same draw, as in plain decoding.
        """
        assert isinstance(self._decoder, PagedDecoder)
        starts = accumulate((1 + len(turn.guess) for turn in completions), initial=0)
        rows, place = dict(zip(completions, starts, strict=False)), 0
        while rows:
            self._sample(logits[list(rows.values())], list(rows))
            rows = {
                turn: row + 1
                for turn, row in rows.items()
                if turn.token_ids[-1:] == turn.guess[place : place + 1] and not turn.done
            }
            place += 1
        for turn in completions:
            if turn.guess:
                self._decoder.confirm(turn)
                turn.guess = []

    def _sample(self, logits: Tensor, completions: Sequence[Completion]) -> None:
        logprobs = shaping.tempered(logits.float(), completions, self._temperature).log_softmax(-1)
        chances = logprobs.double().exp()
        for row, completion in enumerate(completions):
            if shaping.is_narrowed(completion):
                chances[row] = shaping.narrowed(logprobs[row], completion)
        # One draw a token from the row's own generator: its neighbours cannot change what it gets.
        cumulative = chances.cumsum(-1)
        draws = cumulative.new_tensor([[each.random.random()] for each in completions])
        tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
        chosen = logprobs.gather(1, tokens.clamp_(max=logits.shape[1] - 1))
        sampled = torch.cat([tokens.double(), chosen.double()], dim=1).tolist()
        if not all(isfinite(logprob) for _, logprob in sampled):
            raise FloatingPointError("the model's logits are not finite")
        for row, (completion, (token, logprob)) in enumerate(
            zip(completions, sampled, strict=True)
        ):
            completion.token_ids.append(int(token))
            completion.logprobs.append(logprob)
            completion.versions.append(self._version)
            completion.stopped = completion.token_ids[-1] in self._stops
            if completion.alternatives:
                completion.likeliest.append(shaping.likeliest(logprobs[row], completion))
            if matcher := completion.matcher:
                if not completion.stopped:
                    matcher.consume_token(int(token))
                completion.cut = matcher.is_error()
