"""A model that samples: each step is one forward pass, and a token for each turn that is ready."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from math import isfinite

import torch
from torch import Tensor
from transformers import GradientCheckpointingLayer

from envfarm.config import Sampling
from envfarm_trainer import models
from envfarm_trainer.chat import ChatFormat
from envfarm_trainer.completion import Completion
from envfarm_trainer.decoding import shaping
from envfarm_trainer.decoding.choice import choose, steady_tokens
from envfarm_trainer.routers import Routers
from envfarm_trainer.weights import Staged, Weights


class Engine:
    """A model with its chat format. Only `shut_down` and `weights.stage` suit other threads."""

    def __init__(self, name: str, sampling: Sampling) -> None:
        device = models.prepare(sampling.device, sampling.threads)
        self._tokenizer = models.load_tokenizer(name)
        self.chat = ChatFormat(self._tokenizer, name, sampling)
        dtype = "float32" if sampling.dtype == "auto" and device.type != "cuda" else sampling.dtype
        self._model = models.load_model(name, device, dtype)
        self.dtype = str(self._model.dtype).removeprefix("torch.")
        routers = Routers(self._model)
        self._decoder = choose(self._model, name, routers, sampling.cache_mib)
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
        for module in self._model.modules():
            if isinstance(module, GradientCheckpointingLayer):  # The base of every decoder layer.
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
                self._decoder.release(rollout)
            ready, logits = self._decoder.advance(completions)
            if ready:
                self._sample(logits, ready)
        except Exception:
            self._decoder.forget()
            raise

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
