"""The `pytest` grader against plain pytest in the same guest: `python -m benchmarks.grading`."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from statistics import median

from benchmarks.measure import verdict
from envfarm import Attempt, Farm, Task
from envfarm.episode import Episode, Status
from envfarm.files import File
from envfarm_graders.pytest import Pytest

ROUNDS = 7
TARGET = 3


def hidden_tests(count: int) -> str:
    tests = (f"def test_{n}():\n    assert add({n}, 2) == {n + 2}\n" for n in range(count))
    return "from calc import add\n" + "".join(tests)


SUITES = {
    "5 tests": {"test_calc.py": hidden_tests(5)},
    "5 tests and a conftest.py": {"test_calc.py": hidden_tests(5), "conftest.py": ""},
}
LARGER = {"50 tests": {"test_calc.py": hidden_tests(50)}}


async def seconds(work: Callable[[], Awaitable[None]]) -> float:
    started = time.perf_counter()
    await work()
    return time.perf_counter() - started


async def compare(farm: Farm, tests: Mapping[str, str]) -> tuple[float, float]:
    """Medians for the grader and for the baseline, which take turns. No score is cached."""
    fields = {"name": "add", "instruction": "-", "tests": tests, "graders": [{"type": "pytest"}]}
    task = Task.model_validate(fields)
    submission = {"calc.py": File(data=b"def add(a, b):\n    return a + b\n")}
    episode = Episode(id="-", task="add", status=Status.FINISHED, submission=dict(submission))
    attempt = Attempt(task, episode, farm)

    async def grader() -> None:
        assert (await Pytest().grade(attempt)).value == 1

    async def plain() -> None:
        async with attempt.vm() as vm:
            assert (await vm.exec("python3 -m pytest -q /tests")).exit_code == 0

    # The first round builds the grader's snapshot.
    rounds = [(await seconds(grader), await seconds(plain)) for _ in range(1 + ROUNDS)][1:]
    return median(ours for ours, _ in rounds), median(theirs for _, theirs in rounds)


async def main() -> bool:
    met = []
    async with Farm() as farm:
        print(f"     {farm.description}")
        for name, tests in (SUITES | LARGER).items():
            ours, plain = await compare(farm, tests)
            claim = f"{name}: {ours:.2f} s against {plain:.2f} s, {plain / ours:.1f}x faster"
            if name in SUITES:
                met.append(verdict(claim, plain / ours >= TARGET))
            else:
                print(f"     {claim}")
    return all(met)


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
