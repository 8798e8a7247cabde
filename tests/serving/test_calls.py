"""Calls and reasoning, which a random model never writes: its tokens are dictated here."""

from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envfarm.policy.protocol import Call
from envfarm.policy.responder import ChatRequest, Decoding
from envfarm_trainer.chat import ChatFormat
from envfarm_trainer.completion import Completion
from envfarm_trainer.serving.answering import answer
from trainer.tiny import tokenizer

pytestmark = pytest.mark.heavy

CHAT = ChatFormat(tokenizer(), "tiny")
TOOLS = [{"type": "function", "function": {"name": "ls"}}]
LS = CHAT.syntax.write([Call("ls", {"path": "é"})])


async def dictated(text, burst=1, **request):
    """The response, and its pieces. Tokens arrive `burst` at a time."""
    ids, pieces = [*tokenizer().encode(text), CHAT.end_of_turn], []

    async def call(function, *args):
        return function(*args)

    async def complete(turn):
        while not turn.done:
            turn.token_ids = ids[: len(turn.token_ids) + burst]
            turn.versions, turn.stopped = [0] * len(turn.token_ids), turn.token_ids == ids
            turn.on_tokens()

    source = SimpleNamespace(chat=CHAT, call=call, complete=complete)
    turn = Completion([1], 1000, Random(0))
    return await answer(source, turn, ChatRequest([], **request), pieces.append), pieces


async def test_reasoning_prose_and_calls_come_apart():
    text = f"<think>Hm.</think>Look 🙂\n{LS}{LS}"
    response, pieces = await dictated(text, tools=TOOLS)
    assert "".join(piece.text for piece in pieces) == response.reply.text == "Look 🙂"
    assert "".join(piece.reasoning for piece in pieces) == response.reply.reasoning == "Hm."
    assert response.reply.calls == [Call("ls", {"path": "é"})] * 2
    assert (response.finish, len(set(response.call_ids))) == ("tool_calls", 2)
    assert len((await dictated(text, tools=TOOLS, parallel=False))[0].call_ids) == 1
    plain, pieces = await dictated(LS)
    assert "".join(piece.text for piece in pieces) == plain.reply.text == LS and not plain.call_ids


WORDS = st.sampled_from([LS, "<tool_call>", "<think>", "</think>", "🙂", "é", " ", "a", "EN", "D"])


@settings(max_examples=100)
@given(st.lists(WORDS, max_size=8).map("".join), st.sampled_from(["END", "🙂é", "k>a"]))
async def test_an_answer_does_not_depend_on_how_its_tokens_arrive(text, stop):
    request = {"tools": TOOLS, "decoding": Decoding(stop=[stop])}
    slowly, pieces = await dictated(text, 1, **request)
    at_once, _ = await dictated(text, 1000, **request)
    expected = CHAT.read(tokenizer().encode(text.partition(stop)[0]))
    assert slowly.reply == at_once.reply
    assert (slowly.reply.text, slowly.reply.calls) == (expected.text, expected.calls)
    assert expected.text.startswith("".join(piece.text for piece in pieces))
    assert expected.reasoning.startswith("".join(piece.reasoning for piece in pieces))
