"""The KV cache's books: which tokens lie in which page, and who holds it. No tensors are here.

A full page never changes, and any chain that starts with the same tokens may share it. A chain
holds all its pages from the first on, so a page outlives those that are indexed under it.
"""

from collections import Counter
from dataclasses import dataclass, field

PAGE_TOKENS = 16

_Key = tuple[int, ...]
"""The page before, then a page's own tokens."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False)
class Chain:
    """The start of a context, as far as the cache has it."""

    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)


class Pages:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._holders: Counter[int] = Counter()
        self._returned: list[int] = []
        self._index: dict[_Key, int] = {}
        self._keys: dict[int, _Key] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def extent(self) -> int:
        """All page numbers are below this, which is the most that were ever held at once."""
        return self.held + len(self._returned)

    def room(self, chain: Chain) -> int:
        """How many more tokens the chain can take."""
        return (len(chain.pages) + self.capacity - self.held) * PAGE_TOKENS - len(chain.tokens)

    def extend(self, chain: Chain, tokens: list[int]) -> None:
        """The pages that this fills can be adopted at once, before the pass that writes them."""
        full = len(chain.tokens) // PAGE_TOKENS
        chain.tokens += tokens
        self.reserve(chain, 0)
        for number in range(full, len(chain.tokens) // PAGE_TOKENS):
            key, page = _key(chain, chain.tokens, number), chain.pages[number]
            if self._index.setdefault(key, page) == page:
                self._keys[page] = key

    def reserve(self, chain: Chain, tokens: int) -> None:
        """Slots for that many more. Nobody can adopt them, so what they hold may be taken back."""
        while len(chain.pages) < pages_for(len(chain.tokens) + tokens):
            self._hold(chain, self._returned.pop() if self._returned else self.held)

    def rewind(self, chain: Chain, tokens: int) -> None:
        """Keeps at most that many, and no spare page. A full page is kept whole or not at all."""
        if tokens // PAGE_TOKENS < len(chain.tokens) // PAGE_TOKENS:
            tokens -= tokens % PAGE_TOKENS
        del chain.tokens[tokens:]
        self.trim(chain, pages_for(tokens))

    def adopt(self, chain: Chain, tokens: list[int]) -> None:
        """Follows `tokens`, which start with the chain's, as far as others' pages have them."""
        for number in range(len(chain.tokens) // PAGE_TOKENS, len(tokens) // PAGE_TOKENS):
            key = _key(chain, tokens, number)
            if (page := self._index.get(key)) is None:
                return
            self.trim(chain, number)
            self._hold(chain, page)
            chain.tokens += key[1:]

    def share(self, chain: Chain, pages: int) -> Chain:
        """Another hold on the chain's first pages, which must be full."""
        self._holders.update(chain.pages[:pages])
        return Chain(chain.tokens[: pages * PAGE_TOKENS], chain.pages[:pages])

    def trim(self, chain: Chain, pages: int = 0) -> None:
        del chain.tokens[pages * PAGE_TOKENS :]
        while len(chain.pages) > pages:
            page = chain.pages.pop()
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._returned.append(page)
                if key := self._keys.pop(page, None):
                    del self._index[key]

    def _hold(self, chain: Chain, page: int) -> None:
        self._holders[page] += 1
        chain.pages.append(page)


def _key(chain: Chain, tokens: list[int], number: int) -> _Key:
    start = number * PAGE_TOKENS
    return (chain.pages[number - 1] if number else -1, *tokens[start : start + PAGE_TOKENS])
