"""The KV cache's tensors, with a slot for each token of each page."""

from torch import Tensor, nn

from envfarm_trainer.decoding.pages import PAGE_TOKENS


class Store:
    """Keys and values as `[heads, slots, width]`. Their shapes are learnt from the first pass."""

    def __init__(self) -> None:
        self.slots = PAGE_TOKENS
        """Once this is raised, each tensor grows as it is next written."""
        self._tensors: dict[tuple[nn.Module, str], Tensor] = {}

    @property
    def token_bytes(self) -> int:
        return sum(tensor[:, 0].nbytes for tensor in self._tensors.values())

    def write(self, layer: nn.Module, kind: str, where: Tensor, states: Tensor) -> Tensor:
        """Takes `[1, heads, tokens, width]`, and returns all that the layer has of that kind."""
        _, heads, _, width = states.shape
        tensor = self._tensors.get((layer, kind))
        if tensor is None or tensor.shape[1] < self.slots:
            old, tensor = tensor, states.new_empty(heads, self.slots, width)
            if old is not None:
                tensor[:, : old.shape[1]] = old
            self._tensors[layer, kind] = tensor
        return tensor.index_copy_(1, where, states[0])
