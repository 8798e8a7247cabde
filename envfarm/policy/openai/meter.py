"""Counts what the policy spends, and holds it to the budget."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from envfarm.config.api import ApiConfig
from envfarm.errors import BudgetSpent
from envfarm.policy.service import Spending


class Meter:
    def __init__(self, config: ApiConfig) -> None:
        self._config = config
        self._spent = Spending()
        self._held = Spending()
        self._settled = asyncio.Event()

    def total(self, requests: int) -> Spending:
        return replace(self._spent, requests=requests, cost=self._cost(self._spent))

    def add(self, spent: Spending) -> None:
        self._spent = _sum(self._spent, spent)

    @asynccontextmanager
    async def allowing(self, most: Spending) -> AsyncIterator[None]:
        """Waits while those in flight could use the budget up, so only one request can pass it."""
        while self._limit_met_by(_sum(self._spent, self._held)):
            if limit := self._limit_met_by(self._spent):
                raise BudgetSpent(f"{limit} is spent")
            await self._settled.wait()
        self._held = _sum(self._held, most)
        try:
            yield
        finally:
            self._held = _sum(self._held, most, -1)
            self._settled.set()
            self._settled.clear()

    def _limit_met_by(self, spent: Spending) -> str | None:
        tokens, cost = self._config.budget_tokens, self._config.budget_cost
        if tokens and spent.prompt_tokens + spent.completion_tokens >= tokens:
            return f"sampling.api.budget_tokens ({tokens})"
        if cost and (self._cost(spent) or 0) >= cost:
            return f"sampling.api.budget_cost ({cost:g})"
        return None

    def _cost(self, spent: Spending) -> float | None:
        config = self._config
        if config.prompt_price is None or config.completion_price is None:
            return None
        cached_price = config.prompt_price if config.cached_price is None else config.cached_price
        return (
            (spent.prompt_tokens - spent.cached_tokens) * config.prompt_price
            + spent.cached_tokens * cached_price
            + spent.completion_tokens * config.completion_price
        ) / 1e6


def _sum(first: Spending, second: Spending, sign: int = 1) -> Spending:
    names = ("prompt_tokens", "cached_tokens", "completion_tokens", "estimated")
    return Spending(**{name: getattr(first, name) + sign * getattr(second, name) for name in names})
