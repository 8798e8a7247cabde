"""What validation found out about one task. Its text may quote a guest."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

_OUTPUT_CHARS = 8000
_NAMED = 5


class Kind(StrEnum):
    NO_SOLUTION = "no-solution"
    UNSOLVED = "unsolved"
    FREE_REWARD = "free-reward"
    FLAKY = "flaky"
    LEAK = "leak"
    HISTORY = "history"
    NETWORK = "network"
    ERROR = "error"


@dataclass(frozen=True)
class Fault:
    kind: Kind
    message: str
    output: str = ""
    """The evidence: what the tests or the solution printed, or a list of paths."""

    def __post_init__(self) -> None:
        # The verdicts of a whole set are held in memory.
        if len(self.output) > _OUTPUT_CHARS:
            half = _OUTPUT_CHARS // 2
            object.__setattr__(self, "output", f"{self.output[:half]}\n...\n{self.output[-half:]}")


@dataclass
class Verdict:
    task: str
    faults: list[Fault] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """Each check that could not run, and why."""
    notes: list[str] = field(default_factory=list)
    """What a judge said, where it is worth an author's look."""
    solution: list[float | None] = field(default_factory=list)
    """The solution's reward in each repeat, judges aside. None is an error."""
    nothing: list[float | None] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.faults

    def as_json(self) -> dict[str, Any]:
        return {"task": self.task, "passed": self.passed} | asdict(self)


def some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + rest
