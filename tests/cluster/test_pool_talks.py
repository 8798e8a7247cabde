"""What passes between a host and a pool, or the judges."""

# ruff: noqa: F811

import pickle
from dataclasses import replace

import pytest

from api.conftest import no_real_server, server  # noqa: F401
from cluster.pooling import Pooled, Session, Toy, for_ever, hurry, prompt, raising
from envfarm.cluster.calls import ActorLost
from envfarm.cluster.judges import JudgeActor, Judges
from envfarm.cluster.links import PoolLost
from envfarm.config import ModelConfig
from envfarm.errors import BudgetSpent, FarmError, InputError, PolicyError
from envfarm.harness.apply.assisted import merge_with
from envfarm.policy.chat import PromptTooLong
from envfarm.policy.responder import ChatRequest, Refusal
from envfarm.policy.service import Spending
from envfarm.policy.window import NoRoom
from judge.mock_server import completion, failure
from recording.chats import user
from support import add_task, until


@pytest.fixture
async def rig(monkeypatch):
    hurry(monkeypatch)
    async with Pooled() as rig:
        yield rig


async def play(conversation, turns=3):
    replies = [await conversation.reply([])]
    replies += [await conversation.reply(["x" * 100]) for _ in range(turns)]
    replies.append(await conversation.summarise())
    conversation.restart("Go on from the summary.")
    return [*replies, await conversation.reply([])]


async def play_in_the_pool(rig, turns=3):
    async with rig.using() as policy:
        visit = policy.visit()
        replies = await play(conversation := visit.converse(prompt()), turns)
        await visit.collect()
        visit.leave()
    return replies, conversation.segments()


async def test_a_conversation_is_the_same_in_a_pool_and_a_turn_is_one_call(rig):
    await rig.start()
    here = Toy("", None).converse(prompt())
    assert await play_in_the_pool(rig) == (await play(here), here.segments())
    calls = [call for call in rig.link().actor.calls if call not in ("arrive", "open", "report")]
    assert calls == ["take_turn"] * 6 + ["collect"] and rig.copy().open_conversations == 0


async def test_traffic_grows_no_faster_than_the_conversation(rig, monkeypatch):
    monkeypatch.setattr("envfarm.cluster.pools.keeper.REPORT_SECONDS", 1000)
    await rig.start()
    handle, costs = rig.link().actor, []
    for turns in (20, 200):
        handle.bytes = 0
        await play_in_the_pool(rig, turns)
        costs.append(handle.bytes)
    assert 5 * costs[0] < costs[1] < 10 * costs[0]


async def test_a_pool_gets_no_file_of_a_task(rig):
    await rig.start()
    await rig.sample()
    task = rig.copy().prompt.task
    assert add_task().workspace and not (task.workspace or task.tests or task.solution)


class OddError(PolicyError):
    def __init__(self, message, status):
        super().__init__(message)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (NoRoom("cause"), NoRoom),
        (BudgetSpent("cause"), BudgetSpent),
        (OddError("cause", 500), PolicyError),
        (KeyError("cause"), PolicyError),
    ],
)
async def test_a_turns_error_keeps_its_blame_and_the_conversation_is_freed(rig, error, kind):
    await rig.start()
    rig.copy().thinking = raising(error)
    with pytest.raises(kind, match="cause") as caught:
        await rig.sample()
    assert caught.type is kind
    await until(lambda: rig.copy().open_conversations == 0)


async def test_a_host_renews_its_conversations(rig):
    await rig.start()
    talks = rig.link().actor.actor._talks._talks
    async with replace(rig.pools.for_hosts, renew_seconds=0.001).using(rig.link()) as policy:
        await (conversation := policy.converse(prompt())).reply([])
        first = talks[conversation.key].expiry
        await until(first.cancelled)
        assert talks[conversation.key].expiry.when() > first.when()


async def test_a_silent_hosts_conversation_is_freed_in_the_middle_of_a_turn(rig):
    await rig.start()
    rig.link().actor.actor._talks._seconds, rig.copy().thinking = 0.01, for_ever
    with pytest.raises(PoolLost, match="not renewed"):
        async with rig.using() as policy:
            await policy.converse(prompt()).reply([])
    assert rig.copy().open_conversations == 0


async def test_a_script_travels_to_hosts_without_its_file(rig, tmp_path):
    (script := tmp_path / "calls.jsonl").write_text('{"tool": "list_dir"}\n')
    await rig.start(f"script:{script}")
    script.unlink()
    host = pickle.loads(pickle.dumps(rig.pools.for_hosts))
    await host.open()
    async with host.using(None) as policy:
        assert (await policy.converse(prompt()).reply([])).calls[0].tool == "list_dir"
    assert not rig.session.handles


async def first_reply(rig):
    async with rig.using() as policy:
        return await policy.converse(prompt()).reply([])


async def test_one_budget_holds_through_a_resume_and_a_replacement(rig, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789abcdef")
    rig.before_opening = lambda policy: policy.carry_over(Spending(5, prompt_tokens=100))
    sampling = {"api": {"budget_tokens": 120}}
    await rig.start("openai:tiny", pools=[{"name": "eu", "count": 3}], sampling=sampling)
    assert len(rig.session.handles) == 1 and rig.policy.spending().prompt_tokens == 100
    await first_reply(rig)
    await until(lambda: rig.policy.spending().prompt_tokens == 107)
    (old := rig.link()).actor.kill()
    await until(lambda: rig.link() not in (None, old))
    await first_reply(rig)
    with pytest.raises(BudgetSpent):
        await first_reply(rig)
    await rig.policy.close()
    await old.actor.actor.release()
    assert rig.policy.spending() == Spending(7, prompt_tokens=114, completion_tokens=6)
    assert server.http[-1].headers["Authorization"] == "Bearer sk-0123456789abcdef"
    assert b"sk-0123" not in pickle.dumps((rig.session.arguments, rig.pools.for_hosts))


async def test_a_key_that_is_turned_down_is_bad_input(rig, server):
    server.answer = lambda request: failure(401)
    await rig.start("openai:tiny")
    with pytest.raises(InputError, match=r"policy openai:tiny: .*401"):
        await first_reply(rig)


async def test_an_agents_thread_has_only_the_answers_that_were_kept(rig, server):
    server.answer = lambda request: completion(f"answer {len(server.requests)}")
    await rig.start("openai:tiny")
    async with rig.using() as policy:
        thread = policy.visit().thread(1000)
        await thread.answer(ChatRequest([user("never kept")]))
        (await thread.answer(ChatRequest([user("one")]))).keep()
        assert thread.tokens == 10
        with pytest.raises(Refusal) as refusal:
            await thread.answer(ChatRequest([user("too long " * 1000)]))
        await thread.answer(ChatRequest([user("two")]))
    assert refusal.value.code == "context_length_exceeded"
    assert [m["content"] for m in server.requests[-1]["messages"]] == ["one", "answer 2", "two"]


async def test_judges_are_one_client_whose_usage_is_reported(server, monkeypatch):
    hurry(monkeypatch)
    server.script = [completion("yes"), failure(400, code="context_length_exceeded")]
    question = [{"role": "user", "content": "Is it?"}]
    async with Judges({"judge": ModelConfig(spec="openai:tiny")}, session := Session()) as judges:
        models = judges.for_hosts
        assert "judge" in models and "apply" not in models
        assert (await models.get("judge").complete(question, seed=3)).text == "yes"
        with pytest.raises(PromptTooLong, match="model 'judge'"):
            await models.get("judge").complete(question)
        with pytest.raises(InputError, match="needs a model named 'apply'"):
            models.get("apply")
    assert judges.usage() == {"judge": {"requests": 2, "prompt_tokens": 7, "completion_tokens": 3}}
    assert server.requests[0]["seed"] == 3 and session.arguments == [()]


async def test_a_broken_call_to_the_apply_model_is_not_held_against_the_sketch(server, monkeypatch):
    hurry(monkeypatch)
    async with Judges({"apply": ModelConfig(spec="openai:tiny")}, session := Session()) as judges:
        actor = session.handles[0].actor

        async def break_once(*_):
            del actor.complete
            raise ActorLost("it cannot be reached")

        actor.complete = break_once
        with pytest.raises(FarmError, match="its process is lost"):
            await merge_with(judges.for_hosts.get("apply"), "a.py", b"a = 1\n", "a = 2\n")


async def test_restarted_judges_load_again_and_keep_their_usage(server, monkeypatch):
    hurry(monkeypatch)
    server.answer = lambda request: completion("yes")
    async with Judges({"judge": ModelConfig(spec="openai:tiny")}, session := Session()) as judges:
        ask, handle = judges.for_hosts.get("judge").complete, session.handles[0]
        await ask([user("Is it?")])
        await until(lambda: judges.usage()["judge"]["requests"])
        await handle.actor.close()
        with monkeypatch.context() as patch:
            patch.setattr("envfarm.cluster.judges.Models.__aenter__", raising(InputError("full")))
            handle.actor = JudgeActor()
            with pytest.raises(FarmError, match=r"did not load after a restart: .*full"):
                await ask([user("Is it?")])
        handle.actor = JudgeActor()
        assert (await ask([user("Is it?")])).text == "yes"
    assert judges.usage()["judge"]["requests"] == 2
