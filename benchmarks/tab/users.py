"""Simulated users, who talk to a server with the official client. No person is involved."""

import asyncio
from contextlib import suppress
from random import Random
from statistics import fmean
from typing import NamedTuple

from openai import AsyncOpenAI, NotFoundError

from benchmarks.tab.edits import HELD_OUT, KINDS, SEEN, Case, draw

_AT_ONCE = 32
_UNRATED_SHARE = 0.1


class Suggestion(NamedTuple):
    id: str
    text: str
    case: Case

    @property
    def is_wanted(self) -> bool:
        return self.text == self.case.wanted


class SimulatedUsers:
    """Each accepts exactly the line that it was going to type."""

    def __init__(self, client: AsyncOpenAI, seed: int, shuffled: bool) -> None:
        self._client, self._random, self._shuffled = client, Random(seed), shuffled

    async def work(self) -> None:
        """One wave. Shuffled, its ratings are the same but go to the wrong suggestions."""
        random = self._random
        answers = await self._ask([draw(random, SEEN) for _ in range(_AT_ONCE)], store=True)
        rated = [each for each in answers if each.text and random.random() >= _UNRATED_SHARE]
        ratings = ["accept" if each.is_wanted else "reject" for each in rated]
        if self._shuffled:
            random.shuffle(ratings)
        await asyncio.gather(*map(self._rate, rated, ratings))

    async def measure(self, count: int) -> dict[str, float]:
        """On held-out contexts, which are neither recorded nor rated."""
        random, answers = Random(0), list[Suggestion]()
        while len(answers) < count:
            answers += await self._ask([draw(random, HELD_OUT) for _ in range(_AT_ONCE)], False)
        return {"accepted": fmean([each.is_wanted for each in answers if each.text] or [0])} | {
            f"silent, {kind}": fmean(not each.text for each in answers if each.case.kind == kind)
            for kind in KINDS
        }

    async def _ask(self, cases: list[Case], store: bool) -> list[Suggestion]:
        async def ask(case: Case) -> Suggestion:
            answer = await self._client.chat.completions.create(
                model="tab",
                messages=[{"role": "user", "content": case.context}],
                user=f"simulated-{self._random.randrange(10_000)}",
                store=store,
            )
            return Suggestion(answer.id, answer.choices[0].message.content or "", case)

        return await asyncio.gather(*map(ask, cases))

    async def _rate(self, suggestion: Suggestion, rating: str) -> None:
        with suppress(NotFoundError):  # On a busy machine, it may come too late.
            body = {"id": suggestion.id, "rating": rating}
            await self._client.post("/feedback", body=body, cast_to=object)
