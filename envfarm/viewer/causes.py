"""Groups errors whose messages differ only in ids and numbers."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from envfarm.runs.rows import EpisodeRow

_WORD = re.compile(r"\w+")
_DIGIT = re.compile(r"\d")
_CHAIN = re.compile(r"#(?:[-.:,]#)+")


def cause_of(row: EpisodeRow) -> str | None:
    """A short key that a URL can hold, or None if the episode was scored."""
    return _key(row.error or "") if row.reward is None else None


def by_cause(rows: Iterable[EpisodeRow]) -> dict[str, list[EpisodeRow]]:
    """The commonest first."""
    causes = defaultdict(list)
    for row in rows:
        if row.reward is None:
            causes[_key(row.error or "")].append(row)
    return dict(sorted(causes.items(), key=lambda cause: -len(cause[1])))


@lru_cache(maxsize=1 << 16)
def _key(message: str) -> str:
    pattern = _WORD.sub(lambda word: "#" if _DIGIT.search(word[0]) else word[0], message)
    return f"{zlib.crc32(ascii(_CHAIN.sub('#', pattern)).encode()):08x}"
