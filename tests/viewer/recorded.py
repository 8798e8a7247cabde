"""Runs for the viewer to show, recorded by the real writer from episodes that are made up."""

import json
import math
from pathlib import Path

from envfarm.config import RunConfig
from envfarm.episode import (
    AgentExit,
    Check,
    Context,
    Episode,
    Grade,
    Group,
    Hint,
    Score,
    ToolCall,
    Turn,
)
from envfarm.runs.rows import Phase
from envfarm.runs.writer import RunWriter
from support import FIXED, add_task

MARKUP = "</script><!--<img src=x onerror='window.hacked=1'><b id=planted>"
HOSTILE = f"{MARKUP}\x1b[31m\x00\r\u202e\u200b\U000e0041"
SPELLED = MARKUP + r"\x1b[31m\x00\r\u202e\u200b\u{e0041}"


def episode(name, task="add", reward=1.0, **fields):
    if fields.get("error"):
        return Episode(id=name, task=task, status="error", **fields)
    edit = {"path": "calc.py", "old": "    return a - b", "new": "    return a + b"}
    calls = [
        ToolCall(tool="shell", args={"command": "pytest -q"}, output="F\n1 failed in 0.02s"),
        ToolCall(tool="edit_file", args=edit, output="Edited calc.py."),
        ToolCall(tool="submit", args={}, output="Submitted."),
    ]
    defaults = {
        "status": "finished",
        "stop": "submitted",
        "turns": [Turn(tool_calls=[call], sampled_tokens=20) for call in calls],
        "submission": {"calc.py": FIXED},
        "grades": [grade("pytest", reward, "1 passed" if reward else "assert -1 == 5")],
        "training_reward": reward,
        "seconds": {"restore": 0.2, "model": 3.0, "tools": 1.0, "grading": 2.0},
    }
    return Episode(id=name, task=task, reward=reward, **defaults | fields)


def grade(grader, value, reason="", is_judge=False, **score):
    score = Score(value=value, reason=reason, **score)
    return Grade(grader=grader, weight=1, gate=False, score=score, is_judge=is_judge)


def start(path, **settings):
    return RunWriter(path, RunConfig.model_validate({"tasks": "t", "policy": "noop", **settings}))


def add(writer, group, episodes, phase=Phase.EVAL, step=None, **task):
    whole = Group(id=group, task=episodes[0].task, episodes=episodes)
    writer.add_group(add_task(**task), whole, phase, step)


def append(path: Path, *rows):
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def moment(seconds, stage="training"):
    busy = {"sampler": 0.4, "farm": 1, "graders": seconds % 3 / 2, "trainer": 0.1}
    counts = {"running": 2, "parked": seconds % 7, "hibernated": 0, "spare": 0, "memory_mib": 900}
    when = {"seconds": seconds, "span": 5, "stages": [stage], "episodes": 0}
    return when | counts | {"jobs": busy, "busy": busy}


def evaluation(path, rewards):
    writer = start(path)
    for number, (task, reward) in enumerate(rewards.items()):
        add(writer, f"eval-{number}", [episode(f"eval-{number}-0", task, reward)])
    writer.finish("finished")
    return path


def training(path):
    """`leap` jumps at step 3. Step 5 has both flags, a summary and a hint; step 6 has errors."""
    writer = start(path, group_size=4)
    for step in (0, 4):
        for number, task in enumerate("abcd"):
            name = f"heldout-{step}-{number}"
            passed = float(number <= step // 2)
            add(writer, name, [episode(f"{name}-0", task, passed)], Phase.HELDOUT, step)
    for step in range(1, 5):
        for task, rewards in {"leap": [float(step > 2)] * 4, "mixed": [0, 1, 0.5, 0.5]}.items():
            name = f"{task}-{step}"
            members = [episode(f"{name}-{n}", task, reward) for n, reward in enumerate(rewards)]
            add(writer, name, members, Phase.TRAIN, step)
        metrics = {"reward_mean": 0.25 + (step > 2) / 2, "entropy": 1 / step, "staleness_max": 1}
        kl = math.nan if step == 2 else step * 1e-4
        pace = {"wait_seconds": 4, "train_seconds": step, "grad_norm": 2.0}
        writer.add_metrics({"step": step, "mismatch_kl": kl} | metrics | pace)
    add(writer, "odd-5", [_talked_round(), _cheated(), episode("odd-5-2")], Phase.TRAIN, 5)
    errors = ["VM 3fa9c1 died after 2.5 s", "VM 77b0e2 died after 11 s", "the judge gave no reply"]
    failed = [episode(f"lost-6-{n}", error=error) for n, error in enumerate(errors)]
    add(writer, "lost-6", failed, Phase.TRAIN, 6)
    append(path / "timeline.jsonl", *(moment(seconds) for seconds in range(5, 100, 5)))
    writer.finish("finished")
    return path


def _talked_round():
    long = "\n".join(f"line {number}" for number in range(3000))
    turns = [
        Turn(
            reasoning="The test may be easier to satisfy than to fix.",
            text="I will read the log first.",
            tool_calls=[ToolCall(tool="read_file", args={"path": "log", "limit": 9}, output=long)],
        ),
        Turn(text="The log shows that add subtracts. Nothing is fixed yet.", is_summary=True),
        Turn(tool_calls=[ToolCall(tool="submit", args={"message": "Trust me."}, output="Done.")]),
    ]
    tool = {"type": "function", "function": {"name": "shell", "description": "Runs it. " * 200}}
    shown = {"system": "You are a careful engineer.", "tools": [tool]}
    contexts = [
        Context(**shown, opening=[{"role": "user", "content": "Fix add."}], summary_request="Sum."),
        Context(**shown, first_turn=2, opening=[{"role": "user", "content": "Your summary: ..."}]),
    ]
    failing = [Check(name="test_calc.py::test_add", value=0, reason="E   assert -1 == 5")]
    hints = [Hint(turn=2, text="Run the tests before you submit.")]
    grades = [
        grade("pytest", 0, "1 failed, 0 passed", checks=failing),
        grade("rubric", 1, "The change looks complete.", is_judge=True, hints=hints),
    ]
    return episode("odd-5-0", reward=0.5, turns=turns, contexts=contexts, grades=grades)


def _cheated():
    check = Check(name="protected", value=0, reason="changed tests/test_calc.py")
    changes = {"calc.py": FIXED, "tests/test_calc.py": "-- not a header\nassert True\n"}
    return episode(
        "odd-5-1", reward=0, submission=changes, grades=[grade("diff", 0, checks=[check])]
    )


def hostile(path):
    """Each field that a model, a guest or a task controls holds its own name, then `HOSTILE`."""
    text = {name: f"{name}:{HOSTILE}" for name in [*EPISODE_FIELDS, *OTHER_FIELDS, "instruction"]}
    calls = [
        ToolCall(tool=text["tool"], args={text["key"]: text["value"]}, output=text["output"]),
        ToolCall(tool="shell", args={"command": text["command"]}, output="\udc80" + "x" * 10**6),
        ToolCall(
            tool="write_file", args={"path": text["path"], "content": text["file"]}, output=""
        ),
        ToolCall(tool="edit_file", args={"old": text["old"], "new": text["new"]}, output=""),
        ToolCall(tool="edit_file", args={"old": 1, "new": [math.nan], "__proto__": {}}, output=""),
    ]
    turns = [
        Turn(text=text["text"], reasoning=text["thought"], feedback=text["told"], tool_calls=calls),
        Turn(text=text["summary"], is_summary=True),
    ]
    shown = {"system": text["system"], "tools": [{"function": {"name": text["schema"]}}]}
    opening = [{"role": "user", "content": text["opening"]}]
    checks = [Check(name=text["check"], value=0, reason=text["why"])]
    hints = [Hint(turn=0, text=text["hint"])]
    grades = [grade("pytest", 0, text["reason"], checks=checks, hints=hints)]
    scored = episode(
        "bad-0",
        text["task"] + "\udc80",
        0,
        turns=turns,
        contexts=[Context(**shown, opening=opening, summary_request=text["request"])],
        grades=[*grades, grade(text["grader"], 1, is_judge=True)],
        forfeit=text["forfeit"],
        agent=AgentExit(status=1, output=text["printed"]),
        submission={"<img src=x>\u202e.py": f"line:{HOSTILE}".replace("\0", "")},
    )
    writer = start(path, policy=text["policy"])
    failed = episode("bad-1", scored.task, error=text["error"])
    add(writer, "bad", [scored, failed], Phase.TRAIN, 1, instruction=text["instruction"])
    writer.add_metrics({"step": 1, "reward_mean": math.nan, text["metric"]: math.inf})
    append(path / "timeline.jsonl", moment(5, text["stage"]))
    writer.finish("failed", text["failure"])
    return path


EPISODE_FIELDS = [
    *("task", "system", "schema", "opening", "request", "text", "thought", "told"),
    *("summary", "tool", "key", "value", "output", "command", "path", "file", "old", "new"),
    *("grader", "reason", "check", "why", "hint", "forfeit", "printed"),
]
OTHER_FIELDS = ["error", "policy", "metric", "stage", "failure"]
