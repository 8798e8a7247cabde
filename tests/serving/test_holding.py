import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from envfarm_trainer import toolcalls
from envfarm_trainer.serving import holding
from envfarm_trainer.serving.holding import Unfolding, UpToStop
from envfarm_trainer.syntaxes import Granite, Hermes, Llama, Plain

SYNTAXES = [Hermes(), Granite(), Llama(), Plain()]
WORDS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>"),
    *('{"name": "ls"}', '[{"name": "ls"}]', '{"type": "function"', "CALL ls()", "Call ls(", ")"),
    *(" ", "\n", "\n", "`", ";", "<", "[", "{", "a", "é", "CA"),
]


def unfolded(text, syntax, thinking=False, step=1):
    unfolding = Unfolding(syntax.start, thinking)
    pieces = [unfolding.add(text[i : i + step]) for i in range(0, len(text), step)]
    return "".join(prose for prose, _ in pieces), "".join(thought for _, thought in pieces)


@pytest.mark.heavy
@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.name)
@settings(max_examples=300)
@given(st.lists(st.sampled_from(WORDS), max_size=10).map("".join), st.booleans(), st.integers(1, 9))
@example("Call ls(<think>a</think>CALL x)", False, 1)
def test_nothing_that_is_let_out_is_taken_back(syntax, text, thinking, step):
    prose, thought = unfolded(text, syntax, thinking, step)
    reply = toolcalls.parse(text, syntax, thinking)
    assert reply.text.startswith(prose) and reply.reasoning.startswith(thought)


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.name)
def test_only_what_is_in_doubt_is_held(syntax):
    text = "<think> a </think>\n[1] <b>\nCALLS; {x} <think>b\n</think>. <thi"
    assert unfolded(text, syntax) == ("[1] <b>\nCALLS; {x} .", "a\n\nb")
    call = syntax.write([toolcalls.Call("ls", {"path": "."})])
    assert unfolded(f"Well.\n{call}\nThen.", syntax) == ("Well.", "")


def test_a_long_call_is_not_searched_again_for_each_token(monkeypatch):
    searched, speak = [], Unfolding._speak
    monkeypatch.setattr(
        Unfolding, "_speak", lambda self, text: searched.append(len(text)) or speak(self, text)
    )
    unfolded("<tool_call>" + "x" * 100_000, Hermes(), step=4)
    assert sum(searched) < 2 * 100_000 + holding._ALWAYS_SEARCHED**2


@pytest.mark.heavy
@given(st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_stop_string_that_ends_first(text, stops):
    up_to, out = UpToStop(stops), ""
    for char in text:
        out += "" if up_to.is_reached else up_to.add(char)
    found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert out + up_to.held == (text[: min(found)[1]] if found else text)
