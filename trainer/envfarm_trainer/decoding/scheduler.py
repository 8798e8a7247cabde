"""Decides which tokens the next forward pass takes, and whose pages make way. No I/O, no tensors.

Turns are served in order of arrival, and take pages only from idle rollouts and from later turns.
So the first turn always advances, and one that lost pages just reads those tokens again.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple

from envfarm_trainer.completion import Completion
from envfarm_trainer.decoding.pages import PAGE_TOKENS, Chain, Pages, pages_for

# The latest opening prompts outlive their rollouts, for those of the group that have yet to start.
_OPENINGS_KEPT = 8


class Chunk(NamedTuple):
    """Tokens to feed at positions `start` to `end`. `pages` hold them and all before them."""

    turn: Completion
    tokens: list[int]
    start: int
    end: int
    pages: list[int]
    last: bool
    """It reaches the end of the turn, so a token can be sampled."""
    guessed: int = 0
    """How many of its tokens lie beyond that end. A token can be sampled after each."""

    def slots(self, start: int) -> list[int]:
        """Where the tokens from that position on lie in the store."""
        return [
            self.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
            for position in range(start, self.end)
        ]


def length(turn: Completion) -> int:
    return len(turn.context) + len(turn.token_ids)


class Scheduler:
    def __init__(self, capacity: int, prefill_tokens: int) -> None:
        self.pages = Pages(capacity)
        self._prefill_tokens = prefill_tokens
        self._running: dict[Completion, Chain] = {}
        self._idle: dict[Hashable, Chain] = {}
        self._openings: dict[tuple[int, ...], Chain] = {}
        self._opening: set[Completion] = set()

    def plan(self, turns: Sequence[Completion]) -> list[Chunk]:
        """The chunks must all be fed in one pass, as they may read pages that others write."""
        staying = set(turns)
        for turn in [turn for turn in self._running if turn not in staying]:
            self._retire(turn)
        chains = [self._running.get(turn) or self._admit(turn) for turn in turns]
        # Attention needs the whole of a context at once, whatever the bound.
        self.pages.capacity = max(self.pages.capacity, pages_for(length(turns[0])))
        chunks, budget = [], self._prefill_tokens
        for place, (turn, chain) in enumerate(zip(turns, chains, strict=True)):
            unread = self._unread(turn, chain, budget)
            if self.pages.room(chain) < len(unread):
                self._make_room(chain, len(unread), later=chains[place + 1 :])
                unread = unread[: self.pages.room(chain)]
            if unread:
                chunks.append(self._feed(turn, chain, unread))
                budget -= len(unread) if len(unread) > 1 else 0
        # Guesses come last, so that they take no page from a turn.
        return [self._with_guess(each) if each.turn.guess else each for each in chunks]

    def confirm(self, turn: Completion) -> Chunk:
        """Once a turn with a guess is sampled: keeps and returns the part that was right."""
        chain = self._running[turn]
        start, end = len(chain.tokens), length(turn) - 1
        self.pages.extend(chain, right := turn.guess[: end - start])
        self.pages.rewind(chain, end)
        return Chunk(turn, right, start, end, chain.pages, last=True)

    def release(self, rollout: Hashable) -> None:
        for turn in [turn for turn in self._running if turn.rollout == rollout]:
            self._retire(turn)
        self.pages.trim(self._idle.pop(rollout, Chain()))

    def _admit(self, turn: Completion) -> Chain:
        chain = self._idle.pop(turn.rollout, None)
        if chain is None:
            chain = Chain()
            if not turn.routed:
                self._opening.add(turn)
        elif chain.tokens != (known := turn.context[:-1][: len(chain.tokens)]):
            # The context has restarted or lost its end, and may still begin as it did.
            differences = compress(count(), map(ne, chain.tokens, known))
            self.pages.rewind(chain, next(differences, len(known)))
        self._running[turn] = chain
        return chain

    def _retire(self, turn: Completion) -> None:
        chain = self._running.pop(turn)
        self._opening.discard(turn)
        if turn.rollout is None:
            self.pages.trim(chain)
        else:
            self.pages.trim(self._idle.pop(turn.rollout, Chain()))
            self._idle[turn.rollout] = chain

    def _unread(self, turn: Completion, chain: Chain, budget: int) -> list[int]:
        """The last token is always fed, for its logits. On its own it is outside the budget."""
        if len(chain.tokens) == length(turn) - 1:
            return (turn.token_ids or turn.context)[-1:]
        if not budget:
            return []
        tokens = turn.context + turn.token_ids
        self.pages.adopt(chain, tokens[:-1])
        return tokens[len(chain.tokens) : len(chain.tokens) + budget]

    def _feed(self, turn: Completion, chain: Chain, tokens: list[int]) -> Chunk:
        start, end = len(chain.tokens), len(chain.tokens) + len(tokens)
        self.pages.extend(chain, tokens)
        if (last := end == length(turn)) and turn in self._opening:
            self._keep_opening(turn, chain)
        return Chunk(turn, tokens, start, end, chain.pages, last)

    def _with_guess(self, chunk: Chunk) -> Chunk:
        """Cuts the turn's guess to what there is room for."""
        if not chunk.last:
            return chunk
        chain, guess = self._running[chunk.turn], chunk.turn.guess
        self._make_room(chain, len(guess), later=[])
        del guess[self.pages.room(chain) :]
        self.pages.reserve(chain, size := len(guess))
        return chunk._replace(tokens=chunk.tokens + guess, end=chunk.end + size, guessed=size)

    def _keep_opening(self, turn: Completion, chain: Chain) -> None:
        self._opening.remove(turn)
        kept = self.pages.share(chain, (len(turn.context) - 1) // PAGE_TOKENS)
        key = tuple(kept.tokens)
        self.pages.trim(self._openings.pop(key, Chain()))
        self._openings[key] = kept
        if len(self._openings) > _OPENINGS_KEPT:
            self.pages.trim(self._openings.pop(next(iter(self._openings))))

    def _make_room(self, chain: Chain, tokens: int, later: list[Chain]) -> None:
        for victim in self._victims(later):
            while victim.pages and self.pages.room(chain) < tokens:
                self.pages.trim(victim, len(victim.pages) - 1)
            if self.pages.room(chain) >= tokens:
                return

    def _victims(self, later: list[Chain]) -> Iterator[Chain]:
        """Oldest first. Each is forgotten once the caller has taken all its pages."""
        shelves: list[dict[Any, Chain]] = [self._openings, self._idle]
        for shelf in shelves:
            for key in list(shelf):
                yield shelf[key]
                del shelf[key]
        yield from reversed(later)
