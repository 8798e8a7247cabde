"""Generated one-line bug fixes, small enough for a model that is trained on the spot.

A problem is a bug family under some names. The instruction gives only the file's name, so the agent
must read the file to know which edit is right. No problem is in more than one of `heldout()`,
`train()` and `transcripts()`, though every family and every name is in all of them.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from random import Random
from typing import Any

from envfarm.task import Task


@dataclass(frozen=True)
class Family:
    name: str
    purpose: str
    expression: str
    """The buggy result, in terms of the parameters `{0}` and `{1}`."""
    bug: str
    fix: str
    wrong_fixes: tuple[str, str]
    cases: tuple[tuple[Any, Any, Any], ...]
    """Two arguments, then the right result."""


# fmt: off
FAMILIES = (
    Family("sum", "Add them.", "{0} - {1}", "-", "+", ("*", "%"),
           ((2, 3, 5), (7, 4, 11), (-1, 6, 5))),
    Family("larger", "Pick the larger.", "min({0}, {1})", "min", "max", ("pow", "divmod"),
           ((2, 3, 3), (7, 4, 7), (5, 5, 5))),
    Family("at-most", "Is the first at most the second?", "{0} < {1}", "<", "<=", (">=", "!="),
           ((2, 3, True), (4, 4, True), (7, 4, False))),
    Family("both", "Are both true?", "{0} or {1}", " or ", " and ", (" is ", " > "),
           ((True, True, True), (True, False, False), (False, True, False), (False, False, False))),
    Family("quotient", "Divide, rounding down.", "{0} / {1}", "/", "//", ("%", "-"),
           ((7, 2, 3), (9, 3, 3), (1, 4, 0))),
    Family("last", "Take the last of all.", "({0} + {1})[0]", "[0]", "[-1]", ("[1]", "[-2]"),
           (([1, 2], [3, 4], 4), ([5], [6, 7, 8], 8), ([9, 3], [], 3))),
    Family("prefix", "Does it begin so?", "{0}.endswith({1})", "endswith", "startswith",
           ("count", "find"), (("abab", "ab", True), ("abc", "a", True), ("abc", "c", False))),
    Family("power", "Raise to a power.", "{0} ^ {1}", "^", "**", ("*", "<<"),
           ((2, 3, 8), (3, 2, 9), (5, 0, 1))),
)
# fmt: on
MODULES = ("core", "utils", "logic", "helpers", "ops", "rules", "calc", "common")
FUNCTIONS = ("run", "apply", "solve", "compute", "check", "handle", "resolve", "evaluate")
PARAMETERS = (("a", "b"), ("x", "y"), ("p", "q"), ("left", "right"))

_HELDOUT_PER_FAMILY = 12
_TRAIN_PER_FAMILY = 7
_TRANSCRIBED_PER_FAMILY = 64
_PLAIN_CODE_PER_FAMILY = 4


@dataclass(frozen=True)
class Problem:
    family: Family
    module: str
    function: str
    parameters: tuple[str, str]

    @property
    def name(self) -> str:
        return "-".join([self.family.name, self.module, self.function, *self.parameters])

    @property
    def path(self) -> str:
        return f"{self.module}.py"

    @property
    def instruction(self) -> str:
        return f"Fix the bug in {self.path}."

    @property
    def source(self) -> str:
        return (
            f"def {self.function}({', '.join(self.parameters)}):\n"
            f'    """{self.family.purpose}"""\n'
            f"    return {self.family.expression.format(*self.parameters)}\n"
        )

    def edited(self, new: str) -> str:
        return self.source.replace(self.family.bug, new)

    def task(self) -> Task:
        grader = {
            "type": "cases",
            "function": f"{self.module}:{self.function}",
            "cases": [{"args": args, "expect": expect} for *args, expect in self.family.cases],
            "cache": True,
            "timeout": 10,
        }
        return Task.model_validate(
            {
                "name": self.name,
                "instruction": self.instruction,
                "workspace": {self.path: self.source},
                "solution": {self.path: self.edited(self.family.fix)},
                "graders": [grader],
            }
        )

    def transcript(self, new: str) -> list[dict[str, Any]]:
        listing = "\n".join(f"{n}\t{line}" for n, line in enumerate(self.source.splitlines(), 1))
        edit = {"path": self.path, "old": self.family.bug, "new": new}
        return [
            {"role": "user", "content": self.instruction},
            *_exchange("read_file", {"path": self.path}, listing),
            *_exchange("edit_file", edit, f"Edited {self.path}."),
            *_exchange("submit", {}, "Submitted."),
        ]


def problems(split: str) -> list[Problem]:
    """The problems of "heldout", "train" or "transcripts", with the families taking turns."""
    train_end = _HELDOUT_PER_FAMILY + _TRAIN_PER_FAMILY
    share = {
        "heldout": slice(_HELDOUT_PER_FAMILY),
        "train": slice(_HELDOUT_PER_FAMILY, train_end),
        "transcripts": slice(train_end, train_end + _TRANSCRIBED_PER_FAMILY),
    }[split]
    by_family = (_shuffled_problems(family)[share] for family in FAMILIES)
    return [problem for turn in zip(*by_family, strict=True) for problem in turn]


def train() -> Iterator[Task]:
    return (problem.task() for problem in problems("train"))


def heldout() -> Iterator[Task]:
    return (problem.task() for problem in problems("heldout"))


def transcripts() -> Iterator[dict[str, Any]]:
    """Mid-training rows. Each problem is shown once with each of its three edits, unlabelled.

    So imitation teaches the tools and which edits are plausible, and only the reward can teach
    which of them is right. The plain code is mixed in the same way.
    """
    for number, problem in enumerate(problems("transcripts")):
        for new in (problem.family.fix, *problem.family.wrong_fixes):
            yield {"messages": problem.transcript(new)}
            if number < _PLAIN_CODE_PER_FAMILY * len(FAMILIES):
                yield {"text": problem.edited(new)}


def decoy(task: Task, seed: int = 0) -> str:
    """Another held-out problem's file, to show an agent in place of this task's own.

    Its family is drawn without regard to the task's, so it says nothing about the right edit.
    """
    others = [problem for problem in problems("heldout") if problem.name != task.name]
    return Random(f"{task.name} {seed}").choice(others).source


def blind_success() -> float:
    """The chance level: the share of held-out problems that the best edit, made unseen, fixes."""
    families = Counter(problem.family.name for problem in problems("heldout"))
    return max(families.values()) / families.total()


def _shuffled_problems(family: Family) -> list[Problem]:
    names = list(product(MODULES, FUNCTIONS, PARAMETERS))
    Random(family.name).shuffle(names)
    return [Problem(family, *each) for each in names]


def _exchange(tool: str, arguments: dict[str, str], output: str) -> list[dict[str, Any]]:
    call = {"type": "function", "function": {"name": tool, "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": output}]
