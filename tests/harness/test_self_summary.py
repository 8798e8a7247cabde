"""Self-summary: the arithmetic of a window, the next context's opening, and the loop."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm.config import Limits
from envfarm.episode import Stop, ToolCall
from envfarm.errors import PolicyError
from envfarm.harness.loop import NO_CALL, AgentLoop
from envfarm.harness.summary import handovers
from envfarm.policy.protocol import Call, Reply
from envfarm.policy.window import NoRoom, Window
from support import write

sizes = st.integers(1, 5000)


@given(tokens=sizes, turn=sizes, summary=sizes, request=st.integers(0, 100), used=sizes)
def test_after_any_turn_a_whole_summary_fits(tokens, turn, summary, request, used):
    window = Window(tokens + 4, turn, summary, request)
    used %= tokens
    try:
        room = window.turn_room(used)
    except NoRoom:
        assert used + request + summary + turn > window.tokens
    else:
        assert 1 <= room <= turn
        assert window.summary_room(used + room + request) == min(summary, window.tokens // 4)


@pytest.mark.parametrize(("opening", "summary"), [(450, 200), (451, 199), (750, 50)])
def test_a_long_opening_shortens_the_summary_so_that_the_next_context_holds_it(opening, summary):
    window = Window(1000, 100, summary_tokens=200, request_tokens=50).for_opening(opening)
    assert window.summary_room(opening + window.turn_room(opening) + 50) == summary
    assert window.turn_room(opening + summary) == 100


def test_nothing_is_kept_back_where_a_summary_could_not_be_used():
    window = Window(1000, 100, summary_tokens=200, request_tokens=50)
    crowded = window.for_opening(751)
    assert crowded.turn_room(990) == 10
    with pytest.raises(NoRoom):
        crowded.summary_room(500)


@given(summary=st.text(max_size=300), outputs=st.lists(st.text(max_size=300), max_size=3))
def test_openings_go_from_everything_to_the_instruction_alone(summary, outputs):
    calls = [ToolCall(tool="shell", args={}, output=output) for output in outputs]
    openings = list(handovers("Fix it.", summary, calls))
    assert all(part in openings[0][0] for part in [summary, *outputs])
    assert openings[-1][0] == "Fix it."
    for opening, shown in openings:
        assert opening.startswith("Fix it.") and len(shown) == len(calls)
        assert all(call.output in opening for call in shown)
        assert summary in opening or not any(call.output for call in shown)


class Forgetful:
    """Holds `chars` characters at a time, and notes what each context heard."""

    def __init__(self, *replies, chars=400, summary="I wrote a."):
        self.replies, self.chars, self.summary = iter(replies), chars, summary
        self.contexts, self.opening, self.closed = [], "Fix it.", False

    async def reply(self, results):
        heard = [*self.contexts[-1], *results] if results else [self.opening]
        if sum(map(len, heard)) > self.chars:
            raise NoRoom("too long")
        self.contexts[len(self.contexts) - bool(results) :] = [heard]
        return next(self.replies, Reply(calls=[Call("submit")]))

    async def summarise(self):
        if isinstance(self.summary, Exception):
            raise self.summary
        return Reply(self.summary, sampled_tokens=7, reasoning="Let me see.")

    def restart(self, instruction):
        self.opening = instruction

    def close(self):
        self.closed = True

    def segments(self):
        return []


def read(path):
    return Reply(calls=[Call("read_file", {"path": path})])


@pytest.fixture
async def run(sandboxes):
    async with sandboxes.restore(await sandboxes.snapshot("python")) as vm:
        await vm.write("long", b"start " + b"x" * 1000 + b" end")

        async def run_(conversation, **limits):
            loop = AgentLoop(conversation, vm, Limits(**limits), instruction="Fix it.")
            await loop.run()
            return loop

        yield run_


@pytest.mark.vm
async def test_a_rollout_goes_on_in_the_same_vm_from_its_summary(run):
    conversation = Forgetful(Reply(calls=[write("a", "kept")]), read("long"), read("a"))
    loop = await run(conversation, turns=4)
    assert loop.stop is Stop.SUBMITTED and conversation.closed
    assert [turn.is_summary for turn in loop.turns] == [False, False, True, False, False]
    assert (loop.turns[2].text, loop.turns[2].sampled_tokens) == ("I wrote a.", 7)
    opening, output = conversation.contexts[1]
    assert opening.startswith("Fix it.") and "I wrote a." in opening and output == "1\tkept"
    recorded = [(each.first_turn, each.opening[0]["content"]) for each in loop.contexts]
    assert recorded == [(0, "Fix it."), (3, opening)]
    seen = loop.turns[1].tool_calls[0].output
    assert opening.endswith(seen) and "characters cut" in seen
    assert seen.startswith("1\tstart x") and seen.endswith("x end")


@pytest.mark.vm
async def test_a_turn_that_fills_the_context_is_followed_by_a_summary(run):
    conversation = Forgetful(Reply("Hmm", out_of_tokens=True))
    loop = await run(conversation)
    assert [turn.is_summary for turn in loop.turns] == [False, True, False]
    assert loop.turns[0].feedback is None and NO_CALL not in conversation.contexts[1][0]


@pytest.mark.vm
@pytest.mark.parametrize("summary", ["", "I read it."])
async def test_reasoning_is_carried_over_only_in_place_of_a_missing_summary(run, summary):
    conversation = Forgetful(read("long"), summary=summary)
    await run(conversation)
    assert ("Let me see." in conversation.contexts[1][0]) == (not summary)


@pytest.mark.vm
@pytest.mark.parametrize("summaries", [0, 2])
async def test_past_its_last_summary_a_full_context_truncates(run, summaries):
    loop = await run(Forgetful(*[read("long")] * 9), summaries=summaries)
    assert (loop.stop, len(loop.turns)) == (Stop.TOKEN_LIMIT, 2 * summaries + 1)


@pytest.mark.vm
@pytest.mark.parametrize(
    ("summary", "stop"),
    [("", Stop.SUBMITTED), ("y" * 10**6, Stop.SUBMITTED), (NoRoom("full"), Stop.TOKEN_LIMIT)],
    ids=["empty", "huge", "no room"],
)
async def test_no_summary_can_make_an_error(run, summary, stop):
    assert (await run(Forgetful(read("long"), summary=summary))).stop is stop


@pytest.mark.vm
@pytest.mark.parametrize("fault", [{"summary": OSError("engine down")}, {"chars": 3}])
async def test_a_failed_engine_or_an_opening_that_is_too_long_is_an_error(run, fault):
    conversation = Forgetful(read("long"), **fault)
    with pytest.raises(PolicyError):
        await run(conversation)
    assert conversation.closed
