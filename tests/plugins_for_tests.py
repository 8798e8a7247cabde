"""Graders that misbehave on purpose, and others that show what a grader is given."""

import asyncio
import os
import sys
import time
from contextlib import suppress
from typing import ClassVar

from envfarm import Grader, Score


async def spin():
    while True:
        with suppress(Exception):
            sum(range(100_000))


async def leave():
    sys.exit(3)


class Fixed(Grader):
    """Scores `value`, or 0 if the diff lacks `needs`, after some short naps."""

    value: float = 1
    needs: str = ""
    naps: int = 0
    calls: ClassVar[list] = []

    async def grade(self, attempt):
        self.calls.append(self.value)
        for _ in range(self.naps):
            await asyncio.sleep(0.01)
        return Score(value=self.value * (self.needs in attempt.diff), reason=f"needs {self.needs}")


class Faulty(Grader):
    fault: str

    async def grade(self, attempt):
        if self.fault == "hang":
            await asyncio.Event().wait()
        if self.fault == "sleep":
            time.sleep(1e6)
        if self.fault == "spin":
            await asyncio.gather(spin())
        if self.fault == "thread":
            await asyncio.to_thread(time.sleep, 1e6)
        while self.fault == "stubborn":
            with suppress(BaseException):
                await asyncio.sleep(1)
        if self.fault == "unchecked":
            return Score(value=1).model_copy(update={"value": float("nan")})
        if self.fault == "exit":
            raise SystemExit(0)
        if self.fault == "child exits":
            await asyncio.gather(leave())
        if self.fault == "unwatched child exits":
            await asyncio.wait([asyncio.create_task(leave())])
            return Score(value=1)
        if self.fault == "model":
            attempt.model("absent")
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
    async def grade_group(self, attempts):
        longest = max(len(attempt.diff) for attempt in attempts)
        return [Score(value=len(attempt.diff) == longest) for attempt in attempts]
