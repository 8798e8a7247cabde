"""Graders that misbehave on purpose, and others that show what a grader is given."""

import asyncio
import os
from typing import ClassVar

from envfarm import Grader, Score


class Faulty(Grader):
    fault: str

    async def grade(self, attempt):
        if self.fault == "hang":
            await asyncio.Event().wait()
        if self.fault == "cancel":
            raise asyncio.CancelledError
        if self.fault == "nan":
            return Score(value=float("nan"))
        if self.fault == "raise":
            raise KeyError("\x1b[31moops")
        return 1.0


class LosesItsVm(Grader):
    """Kills its own VMM, as an out-of-memory killer might, the first `times` times."""

    times: int
    calls: ClassVar[list] = []

    async def grade(self, attempt):
        self.calls.append(attempt.episode.id)
        async with attempt.vm() as vm:
            if len(self.calls) <= self.times:
                os.kill(vm.link.machine.pid, 9)
            return Score(value=(await vm.exec("test -e /tests/test_calc.py")).exit_code == 0)


class LongestDiffWins(Grader):
    async def grade(self, attempt):
        raise AssertionError("grade_group runs in its place")

    async def grade_group(self, attempts):
        longest = max(len(attempt.diff) for attempt in attempts)
        return [Score(value=len(attempt.diff) == longest) for attempt in attempts]
