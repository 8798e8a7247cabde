"""Tasks and episodes in the shape of the demo's: read a file, edit it, submit."""

import pickle
from functools import cache
from random import Random

from envfarm.controller.group import GroupRequest
from envfarm.episode import (
    Context,
    Episode,
    Grade,
    Group,
    Routes,
    Score,
    Segment,
    Status,
    Stop,
    ToolCall,
    Turn,
)
from envfarm.files import File, Submission
from envfarm.formats.shelves import Placed
from envfarm.runs.ledger import episode_id
from envfarm.runs.packing import pack
from envfarm.task import Task

_BUGGY = 'def run(x, y):\n    """Does it begin so?"""\n    return x.endswith(y)\n'
_INSTRUCTION = "Fix the bug in helpers.py."
_CASES = [{"args": ["ab", y], "expect": y == "a"} for y in "abc"]
_SAMPLED_SHARE = 1 / 3


def task(number: int) -> Placed:
    grader = {"type": "cases", "function": "helpers:run", "cases": _CASES}
    name, files = f"task-{number:07}", {"helpers.py": _BUGGY}
    return name, Task(name=name, instruction=_INSTRUCTION, workspace=files, graders=[grader])


def answer(request: GroupRequest, version: int, tokens: int, packs: bool) -> bytes:
    """As a host would send it. Putting names into a ready one keeps the simulation quick."""
    id_, name = "~" * len(request.id), "^" * len(request.task.name)
    blank = _blank(id_, name, request.size, version, tokens, packs)
    named = blank.replace(id_.encode(), request.id.encode())
    return named.replace(name.encode(), request.task.name.encode())


@cache
def _blank(id_: str, name: str, size: int, version: int, tokens: int, packs: bool) -> bytes:
    episodes = [_episode(episode_id(id_, n), name, n, version, tokens) for n in range(size)]
    group = Group(id=id_, task=name, episodes=episodes)
    return pickle.dumps(pack(task(0)[1], group) if packs else group, pickle.HIGHEST_PROTOCOL)


def _episode(id_: str, name: str, member: int, version: int, tokens: int) -> Episode:
    random, reward = Random(member), float(member % 2)
    mask = [random.random() < _SAMPLED_SHARE for _ in range(tokens)]
    segment = Segment(
        token_ids=[random.randrange(100_000) for _ in mask],
        loss_mask=mask,
        logprobs=[-random.expovariate(1) if sampled else 0.0 for sampled in mask],
        versions=[version if sampled else -1 for sampled in mask],
        routes=Routes(layers=2, top_k=2, data=random.randbytes(8 * (tokens - 1))),
    )
    edit = {"path": "helpers.py", "old": "endswith", "new": "startswith"}
    # A token is about four characters, which a transcript holds as text too.
    read = random.randbytes(2 * tokens).hex()
    calls = [
        ToolCall(tool="read_file", args={"path": "helpers.py"}, output=read),
        ToolCall(tool="edit_file", args=edit, output="Edited helpers.py."),
        ToolCall(tool="submit", args={}, output="Submitted."),
    ]
    fixed = File(data=_BUGGY.replace("endswith", "startswith").encode())
    score = Score(value=reward, reason="3 cases ran")
    return Episode(
        id=id_,
        task=name,
        status=Status.FINISHED,
        stop=Stop.SUBMITTED,
        turns=[Turn(tool_calls=[call], sampled_tokens=sum(mask) // 3) for call in calls],
        contexts=[Context(opening=[{"role": "user", "content": _INSTRUCTION}])],
        segments=[segment],
        submission=Submission({"helpers.py": fixed}, order=["helpers.py"]),
        grades=[Grade(grader="cases", weight=1, gate=False, score=score)],
        reward=reward,
        training_reward=reward,
        seconds={stage: round(random.random(), 3) for stage in ("restore", "model", "tools")},
    )
