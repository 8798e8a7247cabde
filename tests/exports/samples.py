"""Runs to export, written as `envfarm run` writes them."""

from envfarm.config import RunConfig
from envfarm.controller.progress import Stage
from envfarm.episode import Context, Episode, Grade, Group, Score, Status, ToolCall, Turn
from envfarm.exports.export import export
from envfarm.runs.rows import Phase
from envfarm.runs.selection import Selection
from envfarm.runs.writer import RunWriter
from support import ROOT, add_task, read_rows

STORED = ROOT / "tests/stored"
TASK = add_task()
TOOLS = [{"type": "function", "function": {"name": "shell", "parameters": {"type": "object"}}}]
NASTY = "nul \0 name \udcff line \u2028 \x85 escape \x1b[2J \U0001f600"
SEEN = NASTY.replace("\udcff", "?")


def context(opening="Fix add.", **fields):
    defaults = {"system": "Be brief.", "tools": TOOLS}
    return Context(opening=[{"role": "user", "content": opening}], **defaults | fields)


def call(tool="shell", output="ok", **args):
    return ToolCall(tool=tool, args=args, output=output)


def grade(value, grader="pytest"):
    return Grade(grader=grader, weight=1, gate=False, score=Score(value=value))


def episode(reward=1.0, **fields):
    defaults = {
        "id": "-",
        "task": "add",
        "status": Status.ERROR if reward is None else Status.FINISHED,
        "turns": [Turn(tool_calls=[call("submit")])],
        "contexts": [context()],
        "grades": [] if reward is None else [grade(reward)],
    }
    return Episode(reward=reward, **{"training_reward": reward} | defaults | fields)


def long_episode():
    """It makes no call, then a malformed and a good one, and goes on from a summary."""
    malformed = ToolCall(tool="", args={}, output="Error: not JSON", failed=True, malformed=True)
    turns = [
        Turn(text="Hmm.", feedback="Call a tool.", reasoning="Where to start?"),
        Turn(text="<tool_call>{", tool_calls=[malformed, call(command="ls", output="a.py")]),
        Turn(tool_calls=[call(command="cat a.py", output="long")]),
        Turn(text="I read it.", is_summary=True),
        Turn(tool_calls=[call("submit", "Submitted.")]),
    ]
    contexts = [context(summary_request="Sum up."), context("Go on.", first_turn=4)]
    return episode(turns=turns, contexts=contexts)


def nasty_episode():
    deep = []
    for _ in range(198):
        deep = [deep]
    args = {NASTY: NASTY, "nan": float("nan"), "big": 2**70, "third": 1 / 3, "deep": deep}
    turn = Turn(text=NASTY, reasoning=NASTY, tool_calls=[call(NASTY, NASTY, **args)])
    return episode(task=NASTY, turns=[turn], contexts=[context(NASTY)], grades=[grade(1, NASTY)])


def make_run(run, *groups, phase=Phase.EVAL, **settings):
    """A group is a list of episodes. The run is left live."""
    settings = {"tasks": "-", "policy": "openai:model", "group_size": len(groups[0])} | settings
    writer = RunWriter(run, RunConfig.model_validate(settings))
    for number, episodes in enumerate(groups):
        add_group(writer, number, episodes, phase)
    return writer


def add_group(writer, number, episodes, phase=Phase.EVAL, first=0):
    name = f"{phase}-{number:05}"
    members = enumerate(episodes, first)
    named = [each.model_copy(update={"id": f"{name}-{place:03}"}) for place, each in members]
    writer.add_group(TASK, Group(id=name, task="add", episodes=named), phase, None)


def export_to(out, run, kind, **filters):
    return export(run, kind, str(out), Selection.parse(**filters), Stage("exporting", None))


def exported_rows(tmp_path, run, kind, **filters):
    export_to(tmp_path / "out.jsonl", run, kind, **filters)
    return read_rows(tmp_path / "out.jsonl")
