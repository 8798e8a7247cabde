"""A task that only a summary can solve.

The agent can read two pages, each once, and has nothing to take notes with. The first holds three
passwords. The second asks for one of them, and gives the ticket without which no answer counts.
The two never fit in one context, as each of their lines is a token at least.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from random import Random
from typing import Any

from benchmarks.summary.transcripts import ending, exchange, next_opening, user
from envfarm import Attempt, Grader, Score, Task, Tool, ToolContext
from envfarm.episode import ToolCall

WORDS = ("amber", "coral", "ivory", "jade", "lilac", "ochre", "pearl", "teal")
_LOCKS = ("door", "safe", "gate")
_INSTRUCTION = "Read both pages, then answer."
_FILLER = "and so on\n" * 13
_SHARES = {"heldout": slice(96), "train": slice(96, 224), "transcripts": slice(224, None)}


@dataclass(frozen=True)
class _Problem:
    passwords: dict[str, str]
    ticket: int

    @property
    def pages(self) -> tuple[str, str]:
        """What matters is in the middle, which is the first part to be cut from an output."""
        passwords = "".join(f"{lock}: {word}\n" for lock, word in self.passwords.items())
        question = f"What opens the safe?\nYour ticket is {self.ticket}.\n"
        return _FILLER + passwords + _FILLER, _FILLER + question + _FILLER

    def task(self) -> Task:
        return Task(
            name="-".join([*self.passwords.values(), str(self.ticket)]),
            instruction=_INSTRUCTION,
            workspace={"pages": "\f".join(self.pages)},
            tools=[f"{__name__}:NextPage", f"{__name__}:Answer"],
            graders=[Says(text=f"{self.passwords['safe']} {self.ticket}")],
        )


class NextPage(Tool):
    """Read the next page. There is no way back."""

    name = "next_page"

    async def run(self, context: ToolContext) -> str:
        page, _, rest = (await context.vm.read("pages")).partition(b"\f")
        await context.vm.write("pages", rest)
        return page.decode()


class Answer(Tool):
    """Give your answer. A later one takes its place."""

    name = "answer"
    word: str
    ticket: int

    async def run(self, context: ToolContext) -> str:
        await context.vm.write("answer", f"{self.word} {self.ticket}".encode())
        return "Noted."


class Says(Grader):
    text: str

    async def grade(self, attempt: Attempt) -> Score:
        answer = attempt.episode.submission.get("answer")
        return Score(value=float(answer is not None and answer.data == self.text.encode()))


def train() -> Iterator[Task]:
    return (problem.task() for problem in _problems("train"))


def heldout() -> Iterator[Task]:
    return (problem.task() for problem in _problems("heldout"))


def transcripts() -> Iterator[dict[str, Any]]:
    """Each password is summarised equally often, and the answer repeats the summary.

    So imitation teaches the routine, and only the reward can teach what is worth keeping.
    """
    submit = ToolCall(tool="submit", args={}, output="Submitted.")
    for problem in _problems("transcripts"):
        first, second = (ToolCall(tool=NextPage.name, args={}, output=p) for p in problem.pages)
        for lock, word in problem.passwords.items():
            summary = f"{lock}: {word}"
            yield {"messages": [user(_INSTRUCTION), *exchange(first), *ending(second, summary)]}
            arguments = {"word": word, "ticket": problem.ticket}
            answer = ToolCall(tool=Answer.name, args=arguments, output="Noted.")
            opening = next_opening(_INSTRUCTION, summary, second)
            yield {"messages": [opening, *exchange(answer), *exchange(submit)]}


def _problems(split: str) -> list[_Problem]:
    """No three passwords are in more than one split."""
    triples = list(product(WORDS, repeat=len(_LOCKS)))
    (random := Random(0)).shuffle(triples)
    problems = [
        _Problem(dict(zip(_LOCKS, words, strict=True)), random.randrange(len(WORDS)))
        for words in triples
    ]
    return problems[_SHARES[split]]
