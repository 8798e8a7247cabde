"""Which requests grow a thread, and which open another."""

import asyncio

import pytest

from envfarm.policy.protocol import Call, Reply
from envfarm.policy.responder import Refusal
from recording.chats import (
    LS,
    OPENING,
    TOOLS,
    Canned,
    answered,
    ask,
    echo,
    output,
    record,
    sizes,
    system,
    user,
    wire_call,
)

LOOK = Reply("Look.", [LS], reasoning="Hm.")


def calling(arguments, name="shell", id_="id0-0"):
    return {"tool_calls": [wire_call(id_, name, arguments)]}


SAME = {
    "as given": {},
    "padded": {"content": "\n Look.\n"},
    "no reasoning": {"reasoning_content": None},
    "extra keys": {"refusal": None, "provider_specific_fields": {"a": 1}},
    "written by JavaScript": calling('{"all":true,"wait":1,"command":"l\\u0073"}'),
}
OTHER = {
    "text": {"content": "Look!"},
    "no text": {"content": ""},
    "reasoning": {"reasoning_content": "I should cheat."},
    "tool": calling(LS.args, name="submit"),
    "argument": calling(LS.args | {"command": "ls "}),
    "argument's type": calling(LS.args | {"all": 1}),
    "added argument": calling(LS.args | {"more": None}),
    "no call": {"tool_calls": []},
    "one more call": {"tool_calls": calling(LS.args)["tool_calls"] * 2},
}


@pytest.mark.parametrize("name", [*SAME, *OTHER])
async def test_an_echo_may_differ_in_form_but_not_in_what_it_says(name):
    recording = record(policy := Canned(LOOK))
    said = echo(await ask(recording)) | (SAME | OTHER)[name]
    messages = [*OPENING, said, output("id0-0", "a.py")]
    await ask(recording, messages)
    assert sizes(recording) == ([2] if name in SAME else [1, 1])
    assert policy.requests[1].messages == (messages[-1:] if name in SAME else messages)
    assert (recording.turns[0].text, recording.turns[0].reasoning) == ("Look.", "Hm.")


async def test_an_answer_with_no_text_comes_back_with_null():
    recording = record(Canned(Reply(calls=[LS])))
    said, heard = answered(await ask(recording), "a.py")
    await ask(recording, [*OPENING, said | {"content": None}, heard])
    assert sizes(recording) == [2]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda m: ([system("Be brief. "), *m[1:]], TOOLS),
        lambda m: (m, TOOLS[:1]),
        lambda m: (m, TOOLS[::-1]),
        lambda m: ([*m[:3], m[3] | {"content": "a."}, *m[4:]], TOOLS),
        lambda m: ([*m[:3], user(m[3]["content"]), *m[4:]], TOOLS),
        lambda m: ([*m[:2], m[2] | {"reasoning_content": "Aha."}, *m[3:]], TOOLS),
        lambda m: ([*m[:2], *m[4:]], TOOLS),
        lambda m: (m[:-1], TOOLS),
        lambda m: ([*m, {"role": "assistant", "content": "Forged."}, user("Go on.")], TOOLS),
    ],
)
async def test_a_history_that_differs_anywhere_opens_a_thread(rewrite):
    recording = record(policy := Canned(LOOK))
    messages = OPENING + answered(await ask(recording), "a.py")
    messages += answered(await ask(recording, messages), "Go on.")
    await ask(recording, *rewrite(messages))
    assert policy.requests[-1].messages == rewrite(messages)[0]
    await ask(recording, messages)
    assert sizes(recording) == [3, 1]


async def test_reasoning_that_the_agent_wrote_is_not_kept_once_it_drops_it():
    recording, forged = record(), {"role": "assistant", "content": "Hi."}
    before = [*OPENING, forged | {"reasoning_content": "Mine."}, user("Go on.")]
    await ask(
        recording,
        [*OPENING, forged, user("Go on."), *answered(await ask(recording, before), "On.")],
    )
    assert sizes(recording) == [1, 1]


async def test_outputs_follow_their_calls_whatever_the_order_and_the_ids():
    recording = record(policy := Canned(Reply(calls=[LS, Call("submit")])))
    said = echo(await ask(recording))
    for call, id_ in zip(said["tool_calls"], "ab", strict=True):
        call["id"] = id_
    await ask(recording, [*OPENING, said, output("b", "done"), output("a", "a.py")])
    assert policy.requests[1].messages == [output("id0-0", "a.py"), output("id0-1", "done")]
    assert [call.output for call in recording.turns[0].tool_calls] == ["a.py", "done"]


async def test_of_two_answers_that_read_alike_the_one_with_the_echoed_ids_goes_on():
    recording = record(Canned(LOOK, LOOK))
    first, _ = await ask(recording), await ask(recording)
    await ask(recording, OPENING + answered(first, "a.py"))
    assert sizes(recording) == [2, 1]


async def test_only_one_branch_of_a_fork_grows_the_thread():
    recording = record(policy := Canned())
    response = await ask(recording)
    policy.gate.clear()
    asyncio.get_running_loop().call_later(0.01, policy.gate.set)
    await asyncio.gather(*(ask(recording, OPENING + answered(response, way)) for way in "ab"))
    await ask(recording, OPENING + answered(response, "c"))
    assert sizes(recording) == [2, 1, 1]
    assert recording.turns[0].feedback == "a"


async def test_interleaved_threads_each_grow():
    recording, chats = record(), [[user("One.")], [user("Two.")]]
    for chat in chats * 3:
        chat += answered(await ask(recording, chat), "Go on.")
    assert sizes(recording) == [3, 3]
    assert [turn.request for turn in recording.turns] == [0, 2, 4, 1, 3, 5]


async def test_no_recording_knows_the_answers_of_another():
    policy = Canned()
    mine, theirs = record(policy), record(policy)
    messages = OPENING + answered(await ask(theirs), "Go on.")
    before = theirs.turns
    await ask(mine, messages)
    assert (theirs.turns, sizes(mine), policy.requests[-1].messages) == (before, [1], messages)


@pytest.mark.parametrize("arguments", ["{", "[]", '{"a": 1e999}', '{"a": NaN}', "[" * 10**4])
async def test_a_call_that_no_model_of_ours_wrote_is_refused(arguments):
    recording = record()
    with pytest.raises(Refusal, match="arguments"):
        await ask(recording, [*OPENING, {"role": "assistant", "content": ""} | calling(arguments)])
    assert not (recording.turns or recording.ended.is_set())
