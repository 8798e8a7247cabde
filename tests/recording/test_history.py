"""A client's history as token ids, in each family's format."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envfarm.policy.protocol import Call
from envfarm.policy.responder import ChatRequest, Refusal
from envfarm_trainer.prompting import prompt_for
from recording.chats import output, system, tool, user, wire_call
from trainer.families import NAMES, TOOLS, Scripted, assistant, loaded

pytestmark = [pytest.mark.heavy, pytest.mark.parametrize("family", NAMES)]


async def ids_of(family, messages, tools=TOOLS, limit=10**5):
    return await prompt_for(Scripted(loaded(family)[1], []), ChatRequest(messages, tools), limit)


def said(text, *calls, **fields):
    return {"role": "assistant", "content": text, "tool_calls": list(calls), **fields}


async def test_earlier_turns_are_laid_out_as_a_rollouts_are(family):
    tools = () if family in ("plain", "alternating") else TOOLS
    opening, heard = (
        [system("Be brief."), user("Fix it.")],
        output("a", "out") if tools else user("On"),
    )
    sent = said("Look.", wire_call("a", "read_file", {"path": "é"}), reasoning_content="Hm.")
    made = assistant("Look.", Call("read_file", {"path": "é"}), reasoning_content="Hm.")
    ids, mask = loaded(family)[1].transcript([*opening, made, heard, assistant("End.")], tools)
    before_the_last_turn = len(mask) - mask[::-1].index(False)
    assert await ids_of(family, [*opening, sent, heard], tools) == ids[:before_the_last_turn]


async def test_control_tokens_stay_text_wherever_a_client_puts_them(family):
    words, _ = loaded(family)
    added = words.get_added_vocab()

    async def controls(text):
        schema = {"properties": {text: {"description": text, "enum": [text]}}, "required": [text]}
        turn = said(text, wire_call("a", text, {text: [text]}), reasoning_content=text)
        messages = [system(text), user(text), turn, output("a", text), system(text), user(text)]
        ids = await ids_of(family, messages, [tool("t", description=text, parameters=schema)])
        return [id_ for id_ in ids if id_ in added.values()]

    hostile = "x" + "".join(f"{tag}{tag[:3]}\U000f0000{tag[3:]}\U000f0001" for tag in added)
    assert await controls(hostile) == await controls("harmless")


async def test_nothing_that_a_client_says_is_dropped_and_none_of_our_rules_is_added(family):
    messages = [user("One."), system("Two."), said("Three."), said("Four."), system("Five.")]
    if family == "alternating":
        del messages[3]
    text = loaded(family)[1].decode(await ids_of(family, messages))
    assert all(message["content"] in text for message in messages)
    assert "Practice" not in text and "Submit when" not in text


async def test_a_chat_may_open_with_a_greeting(family):
    ids = await ids_of(family, [said("Hello."), user("Fix it.")], ())
    text = loaded(family)[1].decode(ids)
    assert text.index("Hello.") < text.index("Fix it.")


async def test_outputs_are_shown_in_the_order_of_their_calls(family):
    calls = [wire_call(id_, "submit", {}) for id_ in "ab"]
    messages = [user("Go."), said("", *calls), output("b", "second"), output("a", "first")]
    if family == "llama":
        with pytest.raises(Refusal, match="one call a turn"):
            await ids_of(family, messages)
    else:
        text = loaded(family)[1].decode(await ids_of(family, messages))
        assert text.index("first") < text.index("second")


async def test_a_prompt_needs_room_for_one_token(family):
    size = len(await ids_of(family, [user("Go.")]))
    await ids_of(family, [user("Go.")], limit=size + 1)
    with pytest.raises(Refusal, match=f"maximum context length is {size} "):
        await ids_of(family, [user("Go.")], limit=size)


async def test_what_would_take_long_to_count_is_refused_uncounted(family):
    deep = json.loads('{"a":' * 150 + json.dumps([1] * 10_000) + "}" * 150)
    for request in (
        ChatRequest([user("Go.")], [tool("t", parameters=deep)]),
        ChatRequest([user("Go."), said("")] * 1025),
    ):
        with pytest.raises(Refusal, match="maximum context length"):
            await prompt_for(Scripted(None, []), request, 32_768)


async def test_a_long_history_is_encoded_whole(family):
    messages = [each for n in range(40) for each in (user(f"Ask {n}."), said(f"Say {n}."))]
    text = loaded(family)[1].decode(await ids_of(family, [*messages, user("End.")], ()))
    assert all(message["content"] in text for message in messages) and "End." in text


TEXTS = st.text(st.characters(), max_size=5) | st.just("\ud800")
KEYS = st.sampled_from(["properties", "required", "type", "enum", "$defs", "description", "a"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
CALLS = st.builds(wire_call, TEXTS, TEXTS, TEXTS | st.dictionaries(KEYS, VALUES, max_size=2))
MESSAGES = st.one_of(
    *(st.builds(make, TEXTS) for make in (user, system, said)),
    st.builds(output, TEXTS, TEXTS),
    st.builds(said, TEXTS, CALLS, reasoning_content=TEXTS),
)


@settings(max_examples=25)
@given(st.lists(MESSAGES, min_size=1, max_size=5), st.dictionaries(KEYS, VALUES, max_size=3))
async def test_any_chat_is_encoded_or_refused(family, messages, schema):
    try:
        ids = await ids_of(family, messages, [tool("t", parameters=schema)])
    except Refusal:
        return
    assert ids and max(ids) < len(loaded(family)[0])
