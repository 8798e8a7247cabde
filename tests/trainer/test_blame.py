"""Whatever a token-level policy samples, its episode is scored."""

import pytest

from envfarm.episode import Episode, Status, Stop
from envfarm.harness.loop import NO_CALL
from envfarm.policy.protocol import Call
from envfarm.policy.scripted import NoopPolicy
from envfarm_trainer.conversation import TokenConversation
from envfarm_trainer.syntaxes import Granite, Hermes, Llama, Plain
from support import FIXED, add_task, run_group, shell, write
from trainer.families import Scripted, loaded

pytestmark = pytest.mark.vm

each_syntax = pytest.mark.parametrize(
    "syntax", [Hermes(), Granite(), Llama(), Plain()], ids=lambda syntax: syntax.name
)


class Says(NoopPolicy):
    def __init__(self, family, texts):
        words, self.chat = loaded(family)
        self.turns = [[*words.encode(text), self.chat.end_of_turn] for text in texts]

    def converse(self, prompt):
        return TokenConversation(Scripted(self.chat, self.turns), prompt)


async def play(farm, syntax, texts):
    policy = Says(syntax.name, texts)
    group = await run_group(farm, add_task(), policy, limits={"turns": len(texts)})
    (episode,) = group.episodes
    assert (episode.error, episode.retries) == (None, 0)
    assert Episode.model_validate_json(episode.model_dump_json()).reward == episode.reward
    return episode


@each_syntax
async def test_mistakes_are_answered_and_the_work_still_counts(sandboxes, syntax):
    controls = " ".join(loaded(syntax.name)[0].get_added_vocab()).encode().hex()
    calls = [
        Call("no_such_tool"),
        shell(f"python3 -c \"print(bytes.fromhex('{controls}').decode())\""),
        write("calc.py", FIXED),
        Call("submit"),
    ]
    unknown, *good = (syntax.write([call]) for call in calls)
    episode = await play(sandboxes, syntax, ["", good[-1][:-2], unknown, *good])
    assert (episode.status, episode.reward) == (Status.FINISHED, 1.0)
    assert episode.turns[0].feedback == NO_CALL
    made = [call for turn in episode.turns for call in turn.tool_calls]
    assert [call.failed for call in made] == [True, True, False, False, False]
    assert "was not run" in made[0].output


@each_syntax
async def test_nothing_but_mistakes_scores_zero(sandboxes, syntax):
    fix = syntax.write([write("calc.py", FIXED)])
    deep = [
        syntax.write([Call("shell", {"command": 7})]).replace("7", "[" * depth + "]" * depth)
        for depth in (190, 400)
    ]
    episode = await play(sandboxes, syntax, ["", f"<think>\n{fix}", fix[:-2], *deep, ""])
    assert (episode.status, episode.stop) == (Status.TRUNCATED, Stop.TURN_LIMIT)
    assert episode.reward == 0.0
    assert episode.turns[1].reasoning == fix
