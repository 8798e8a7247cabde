"""Rate limits, totals and the budget, with no VM."""

import asyncio
import time

import pytest
from pydantic import ValidationError

from api.chat_server import SUBMIT, api_policy, calling, converse
from envfarm.config.api import ApiConfig
from envfarm.errors import BudgetSpent, PolicyError
from envfarm.policy.service import Spending
from judge.mock_server import failure, hang
from support import until

PRICES = {"prompt_price": 2, "completion_price": 10}


def ask(policy, times):
    replies = (converse(policy).reply([]) for _ in range(times))
    return asyncio.gather(*replies, return_exceptions=True)


async def test_requests_are_spread_over_the_minute_retries_too(server):
    server.script = [failure(500)]
    async with api_policy(requests_per_minute=1200) as policy:
        started = time.monotonic()
        await ask(policy, 3)
    assert [at - started >= n * 0.05 for n, at in enumerate(server.times)] == [True] * 4


async def test_tokens_are_paid_for_as_the_server_counted_them(server):
    server.script = [calling(SUBMIT, tokens=(1000, 1000))]
    async with api_policy(tokens_per_minute=600_000) as policy:
        await ask(policy, 1)
        await ask(policy, 1)
    assert server.times[1] - server.times[0] >= 0.19


async def test_a_429_uses_up_no_retry_while_others_get_through(server):
    async def crowded_out(request):
        await converse(policy).reply([])
        return failure(429)

    server.script = [step for _ in range(3) for step in (crowded_out, calling(SUBMIT))]
    async with api_policy(retries=0) as policy:
        assert (await converse(policy).reply([])).calls
        server.script = [failure(429)]
        with pytest.raises(PolicyError, match="429"):
            await converse(policy).reply([])


@pytest.mark.parametrize(("cached_price", "cost"), [(None, 0.0052), (0.5, 0.004)])
async def test_totals_count_cached_and_reasoning_tokens(server, cached_price, cost):
    server.script = [
        failure(500),
        calling(SUBMIT, tokens=(1000, 50), usage={"prompt_tokens_details": {"cached_tokens": 800}}),
        calling(SUBMIT, tokens=(100, 50), usage={"total_tokens": 350, "prompt_tokens_details": 1}),
    ]
    async with api_policy(**PRICES, cached_price=cached_price) as policy:
        await ask(policy, 2)
    assert policy.spending() == Spending(3, 1100, 800, 300, 0, pytest.approx(cost))


@pytest.mark.parametrize(
    "answer",
    [
        lambda _: calling(SUBMIT, tokens=(None, None)),
        lambda _: failure(400, code="tool_use_failed"),
    ],
    ids=["no usage", "unparsed"],
)
async def test_a_server_that_counts_nothing_cannot_switch_the_budget_off(server, answer):
    server.answer = answer
    async with api_policy(budget_tokens=200) as policy:
        assert isinstance((await ask(policy, 10))[-1], BudgetSpent)
    assert policy.spending().estimated == len(server.requests) > 1
    assert policy.spending().cost is None


@pytest.mark.parametrize("budget", [{"budget_tokens": 1000}, {"budget_cost": 0.0077, **PRICES}])
async def test_a_budget_is_passed_by_one_request_at_most(server, budget):
    async def answer(request):
        await until(lambda: len(server.requests) > 4)
        return calling(SUBMIT, tokens=(40, 100))

    server.answer = answer
    async with api_policy(turn_tokens=100, **budget) as policy:
        replies = await ask(policy, 30)
    assert len(server.requests) == 8
    assert sum(isinstance(reply, BudgetSpent) for reply in replies) == 22


async def test_a_cancelled_request_gives_its_share_of_the_budget_back(server):
    server.script = [hang]
    async with api_policy(budget_tokens=100) as policy:
        stuck, waiting = ask(policy, 1), ask(policy, 1)
        await until(lambda: server.requests)
        stuck.cancel()
        assert (await waiting)[0].calls
        await asyncio.wait([stuck])
        stuck.exception()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budget_cost": 5}, "needs both prompt_price and completion_price"),
        ({"prompt_price": 0}, "needs both"),
        ({"cached_price": 1}, "needs both"),
        ({"extra_body": {"max_tokens": 5}}, "cannot set 'max_tokens'"),
        ({"base_url": "http://me:secret@host"}, "cannot have credentials"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        ApiConfig(**settings)
