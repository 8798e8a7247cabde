"""Records which experts a mixture-of-experts model chose, and makes it choose them again.

Routes are `[rows, tokens, layers, top_k]`. Every router here returns `(logits, weights, experts)`
for the flattened tokens.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from envfarm.errors import InputError

_Choice = tuple[Tensor, Tensor, Tensor]
_WITHOUT_REPLAY = "set train.router_replay = false to train without it"


def _softmax_over_chosen(router: nn.Module, logits: Tensor, experts: Tensor) -> Tensor:
    return logits.gather(-1, experts).softmax(-1)


def _softmax_as_configured(router: nn.Module, logits: Tensor, experts: Tensor) -> Tensor:
    if router.norm_topk_prob:
        return _softmax_over_chosen(router, logits, experts)
    return logits.softmax(-1).gather(-1, experts)


@dataclass(frozen=True)
class Family:
    router_path: str
    """How the names of its router modules end."""
    weigh: Callable[[nn.Module, Tensor, Tensor], Tensor]
    """The gate scores that a router gives to a set of experts, from its logits."""


FAMILIES = {
    "granitemoe": Family(".block_sparse_moe.router", _softmax_over_chosen),
    "mixtral": Family(".mlp.gate", _softmax_over_chosen),
    "olmoe": Family(".mlp.gate", _softmax_as_configured),
    "qwen3_moe": Family(".mlp.gate", _softmax_as_configured),
}


class Routers:
    """A model's routers in layer order. A dense model or an unknown family has none."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._family = FAMILIES.get(model.config.model_type)
        self._modules = [
            module
            for name, module in model.named_modules()
            if self._family and name.endswith(self._family.router_path)
        ]

    def __len__(self) -> int:
        return len(self._modules)

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Yields a list that one forward pass fills with each layer's `[rows * tokens, top_k]`."""
        chosen: list[Tensor] = []
        with ExitStack() as hooks:
            for module in self._modules:
                hook = module.register_forward_hook(lambda _, __, out: chosen.append(out[2]))
                hooks.enter_context(hook)
            yield chosen

    @contextmanager
    def replaying(self, routes: Tensor | None) -> Iterator[None]:
        """Fixes the experts. Their gate scores stay live, so the routers still get a gradient."""
        with ExitStack() as hooks:
            if routes is not None:
                layers = routes.flatten(0, 1).long().unbind(1)
                for module, experts in zip(self._modules, layers, strict=True):
                    hook = module.register_forward_hook(partial(self._replay, experts))
                    hooks.enter_context(hook)
            yield

    def _replay(self, experts: Tensor, router: nn.Module, _: object, own: _Choice) -> _Choice:
        assert self._family
        logits, weights, _ = own
        return logits, self._family.weigh(router, logits.float(), experts).to(weights), experts

    def check_replay(self) -> None:
        """Raises `InputError` unless the model is dense, or replay provably steers it."""
        family = self._model.config.model_type
        if not self._modules:
            if any("expert" in name for name, _ in self._model.named_modules()):
                raise InputError(
                    f"router replay does not support '{family}' models, only "
                    f"{', '.join(FAMILIES)}; {_WITHOUT_REPLAY}"
                )
        elif not self._replay_steers():
            raise InputError(
                f"router replay failed its self-check on this '{family}' model; {_WITHOUT_REPLAY}"
            )

    @torch.no_grad()
    def _replay_steers(self) -> bool:
        ids = torch.arange(16, device=self._model.device)[None]

        def logits(routes: Tensor | None) -> Tensor:
            with self.replaying(routes):
                result: Tensor = self._model(input_ids=ids, use_cache=False).logits
            return result

        with self.recording() as chosen:
            own = logits(None)
        routes = torch.stack(chosen, dim=1)[None]
        faithful = torch.allclose(logits(routes), own, rtol=1e-3, atol=1e-3)
        obeyed = not routes.any() or not torch.equal(logits(torch.zeros_like(routes)), own)
        return faithful and obeyed
