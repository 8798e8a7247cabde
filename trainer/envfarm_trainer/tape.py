"""One context window's tokens, as they were heard and sampled."""

from dataclasses import dataclass, field

from envfarm.episode import Routes, Segment
from envfarm_trainer.completion import Completion
from envfarm_trainer.source import TokenSource


@dataclass
class Tape:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    routes: bytearray = field(default_factory=bytearray)

    @property
    def routed(self) -> int:
        return max(len(self.token_ids) - 1, 0)

    def add(self, heard: list[int], turn: Completion) -> None:
        self.token_ids += heard + turn.token_ids
        self.logprobs += [0.0] * len(heard) + turn.logprobs
        self.versions += [-1] * len(heard) + turn.versions
        self.routes += turn.routes

    def cut(self, tokens: int) -> None:
        row_bytes = len(self.routes) // max(self.routed, 1)
        del self.token_ids[tokens:], self.logprobs[tokens:], self.versions[tokens:]
        del self.routes[self.routed * row_bytes :]

    def segments(self, source: TokenSource) -> list[Segment]:
        """One, unless it is empty."""
        if not self.token_ids:
            return []
        routes = None
        if layers := source.routed_layers:
            top_k = len(self.routes) // (2 * layers * self.routed)
            routes = Routes(layers=layers, top_k=top_k, data=bytes(self.routes))
        segment = Segment(
            token_ids=self.token_ids,
            loss_mask=[version >= 0 for version in self.versions],
            logprobs=self.logprobs,
            versions=self.versions,
            temperature=source.sampling.temperature,
            routes=routes,
        )
        return [segment]
