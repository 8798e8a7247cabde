"""What an agent's model sampled is what the trainer learns from, whatever the agent does."""

import asyncio
import json
import socket
from itertools import compress, count
from random import Random
from types import SimpleNamespace

import pytest
import torch

import envfarm
from engines.conftest import moe, rig  # noqa: F401
from engines.rig import BOTH
from envfarm.config import Sampling, Train
from envfarm.episode import Hint, Segment
from envfarm.errors import InputError
from envfarm.policy.learning import TrainerSetup
from envfarm.policy.protocol import Call
from envfarm.policy.responder import ChatRequest
from envfarm.serving.connections import serve_connection
from envfarm_trainer import advantages, grpo, models
from envfarm_trainer.hints import by_turn, hinted_turns
from envfarm_trainer.policy import HfPolicy
from envfarm_trainer.token_thread import TokenThread
from exports.samples import episode, export_to, exported_rows, make_run
from recording.agents import RandomAgent, Watched, sampled_logprobs, sampled_runs
from recording.chats import OPENING, answered, ask, output, record, sizes, user
from support import read_rows
from trainer import tiny
from trainer.families import NAMES, TOOLS, Scripted, assistant, loaded
from trainer.test_exact_tokens import KINDS, READ, sampled

pytestmark = pytest.mark.heavy

TEMPERATURE = 0.7


class Playing(Scripted):
    """It takes a moment, in which a request can be cancelled."""

    embedded = False

    async def complete(self, completion):
        await asyncio.sleep(0)
        await super().complete(completion)


def scripted(family, turns, **limits):
    source = Playing(loaded(family)[1], turns)
    policy = SimpleNamespace(thread=lambda tokens: TokenThread(source, tokens))
    return record(policy, **limits), Watched(source)


def written(family, message):
    return [*compress(*loaded(family)[1].transcript([user("?"), message]))]


@pytest.fixture
async def policy(moe):  # noqa: F811
    policy = HfPolicy(moe, Sampling(turn_tokens=6, threads=1, temperature=TEMPERATURE))
    await policy.open()
    yield policy
    await policy.close()


@pytest.mark.parametrize("family", NAMES)
async def test_each_sampled_token_has_loss_once_in_every_format(family):
    for seed in range(4):
        random = Random(seed)
        turns = (sampled(family, random.choice(KINDS), random) for _ in count())
        recording, watched = scripted(family, turns, tokens=10**6)
        await (agent := RandomAgent(recording, random)).run(10)
        watched.check(recording)
        assert len(recording.segments()) == agent.threads


@pytest.mark.parametrize("seed", range(5))
async def test_each_logprob_is_that_of_a_fresh_pass_over_its_segment(policy, seed):
    recording, watched = record(policy, seed, tokens=200, summaries=99), Watched(policy._opened())
    await (agent := RandomAgent(recording, Random(seed))).run(12)
    watched.check(recording)
    segments = recording.segments()
    assert len(recording.turns) > len(segments) == agent.threads > 1
    model = models.load_model(policy.model, torch.device("cpu"))
    for segment in segments:
        ids = torch.tensor([segment.token_ids])
        with torch.no_grad():
            fresh = model(ids, output_router_logits=True)
        logprobs = (fresh.logits[0, :-1] / TEMPERATURE).log_softmax(-1).gather(1, ids.T[1:])
        expected = logprobs[torch.tensor(segment.loss_mask[1:]), 0].tolist()
        assert sampled_logprobs([segment]) == pytest.approx(expected, abs=1e-4)
        routes = torch.stack(fresh.router_logits, 1)[:-1].topk(tiny.TOP_K).indices
        assert tiny.routes_of(segment).sort().values.equal(routes.sort().values)


def test_a_tokenizer_that_cannot_be_read_is_bad_input(moe, tmp_path, monkeypatch):  # noqa: F811
    def refuse(*_, **__):
        raise ValueError("unknown decoder")

    monkeypatch.setattr("llguidance.hf.from_tokenizer", refuse)
    monkeypatch.chdir(tmp_path)
    task = {"name": "a", "instruction": "Go.", "agent": {"command": "true"}}
    task["graders"] = [{"type": "command", "command": "true"}]
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    config = {"tasks": "tasks.jsonl", "policy": f"hf:{moe}", "farm": {"backend": "process"}}
    with pytest.raises(InputError, match=r"cannot answer an agent program: .*unknown decoder"):
        envfarm.run(config)


def retokenised(segment):
    """As a proxy that logs text would build it. A turn keeps what it can of its log-probs."""
    words, ids, logprobs, end = tiny.tokenizer(), [], [], 0
    for run in sampled_runs(segment):
        heard, end = segment.token_ids[end : run.start], run.stop
        said = words.encode(words.decode(segment.token_ids[run]), add_special_tokens=False)
        kept = segment.logprobs[run][: len(said)]
        ids += heard + said
        logprobs += [0.0] * len(heard) + kept + [0.0] * (len(said) - len(kept))
    mask, versions = [q < 0 for q in logprobs], [0 if q < 0 else -1 for q in logprobs]
    fields = {"loss_mask": mask, "logprobs": logprobs, "versions": versions}
    return Segment(token_ids=ids, temperature=segment.temperature, **fields)


async def test_a_step_has_the_mismatch_of_our_own_harness_which_text_would_not(policy):
    async def ours(seed):
        conversation = policy.converse(tiny.prompt(seed=seed))
        for turn in range(8):
            await conversation.reply(["go on"] * bool(turn))
        return conversation.segments()

    async def theirs(seed):
        await RandomAgent(recording := record(policy, seed), Random(seed)).run(8)
        return recording.segments()

    def step(segments, **config):
        config = Train(threads=1, max_mismatch_kl=1e9, **config)
        learner = grpo.Learner(TrainerSetup(policy.model, config, 0, "unused"))
        return learner.step(advantages.rollouts([tiny.group([1.0, 0.0, 1.0, 0.0], segments)]))

    own, recorded = [await asyncio.gather(*map(side, range(4))) for side in (ours, theirs)]
    assert min(map(len, recorded)) > 1
    harness, agent = step(own), step(recorded)
    text = step([[*map(retokenised, each)] for each in recorded], router_replay=False)
    print(*(f"{each['mismatch_kl']:.2g}" for each in (harness, agent, text)))
    assert agent["tokens"] == sum(len(sampled_logprobs(each)) for each in recorded)
    assert agent["grad_norm"] > 0 and not agent["skipped"]
    assert max(harness["mismatch_kl"], agent["mismatch_kl"]) < 1e-7
    assert step(recorded, router_replay=False)["mismatch_kl"] < 1e-7 < 0.1 < text["mismatch_kl"]


@pytest.mark.parametrize("dialect", BOTH)
async def test_an_engines_tokens_end_at_a_stop_string_and_keep_their_versions(rig, dialect):  # noqa: F811
    await rig.train(await rig.engine(dialect), turn_tokens=12)
    free = (await ask(record(rig.policy))).reply
    stop = next(char for char in free.text[1:] if char.isascii() and char.isalnum())
    cut = await ask(recording := record(rig.policy), stop=[stop])
    [segment] = recording.segments()
    assert sum(segment.loss_mask) == cut.reply.sampled_tokens < free.sampled_tokens
    assert rig.gaps(segment).max() < 1e-4 and segment.routes
    await rig.step()
    said = {"role": "assistant", "content": recording.turns[0].text}
    await ask(recording, [*OPENING, said, user("On.")], max_tokens=3)
    [grown] = recording.segments()
    assert [*compress(grown.versions, grown.loss_mask)] == [0] * sum(segment.loss_mask) + [1] * 3


@pytest.mark.parametrize(("echoed", "threads"), [("Run it.", [1, 1]), ("Run it.</code>", [2])])
async def test_a_thread_does_not_grow_from_a_stop_string_that_the_agent_never_saw(echoed, threads):
    turn = written("plain", assistant("Run it.</code> It printed 3."))
    recording, watched = scripted("plain", [turn] * 2)
    assert (await ask(recording, stop=["</code>"])).reply.text == "Run it."
    await ask(recording, [*OPENING, {"role": "assistant", "content": echoed}, user("It failed.")])
    watched.check(recording)
    assert sizes(recording) == threads and recording.turns[0].feedback == "It failed."


async def test_nor_from_a_call_that_it_was_not_given():
    recording, _ = scripted("hermes", [written("hermes", assistant("", READ, Call("submit")))] * 2)
    response = await recording.chat(
        ChatRequest(OPENING, TOOLS, parallel=False, required=["submit"])
    )
    await ask(recording, OPENING + answered(response, "text"), TOOLS)
    assert sizes(recording) == [1, 1]
    assert [call.answered_by for call in recording.turns[0].tool_calls] == ["agent", None]


@pytest.mark.parametrize("streams", [False, True])
async def test_the_official_clients_own_echo_grows_one_segment(streams):
    from openai import AsyncOpenAI

    said = [assistant("", READ, READ, reasoning_content="Hm."), assistant("Done."), assistant("")]
    recording, watched = scripted("hermes", [written("hermes", each) for each in said])
    chat = {"model": "any", "messages": [user("Go.")], "tools": TOOLS}

    async def answer(completions):
        if not streams:
            return await completions.create(**chat)
        async with completions.stream(**chat) as stream:
            return await stream.get_final_completion()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)

        async def serve():
            while True:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
                await serve_connection(recording, sock)

        server, url = asyncio.create_task(serve()), f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none", timeout=60) as client:
            for _ in said:
                message = (await answer(client.chat.completions)).choices[0].message
                outputs = [output(call.id, "text") for call in message.tool_calls or ()]
                chat["messages"] += [message.model_dump(), *(outputs or [user("Go on.")])]
        server.cancel()
        await asyncio.wait([server])
    watched.check(recording)
    assert sizes(recording) == [3]


async def interleaved():
    turns = [written("hermes", assistant(f"Turn {n}.", READ)) for n in range(4)]
    (recording, _), chats = scripted("hermes", turns), [[user("One.")], [user("Two.")]]
    for chat in chats * 2:
        response = await ask(recording, chat, TOOLS)
        chat += [answered(response)[0], output(response.call_ids[0], "text")]
    return recording


async def test_a_hint_lands_on_its_turn_among_several_threads():
    recording, chat = await interleaved(), loaded("hermes")[1]
    hints = by_turn([Hint(turn=number, text=f"Hint {number}.") for number in range(4)])
    found = hinted_turns(recording.segments(), hints, chat)
    for number, (turn, hinted) in enumerate(zip(recording.turns, found, strict=True)):
        said = hinted.segment.token_ids[hinted.said.start : hinted.said.stop - 1]
        assert chat.read(said).text == turn.text and hints[number] in chat.decode(hinted.with_hint)


async def test_exports_have_each_threads_tokens(tmp_path):
    recording, chat = await interleaved(), loaded("hermes")[1]
    segments = recording.segments()
    made = episode(turns=recording.turns, contexts=recording.contexts, segments=segments)
    make_run(tmp_path / "run", [made]).finish("finished")
    [row] = exported_rows(tmp_path, tmp_path / "run", "tokens")
    assert [Segment(**fields) for fields in row["segments"]] == segments
    export_to(tmp_path / "atif.jsonl", tmp_path / "run", "atif")
    steps = [s for s in read_rows(tmp_path / "atif.jsonl")[0]["steps"] if s["source"] == "agent"]
    texts = [chat.read(step["metrics"]["completion_token_ids"][:-1]).text for step in steps]
    assert texts == [step["message"] for step in steps] == [f"Turn {n}." for n in (0, 2, 1, 3)]
