"""What the worst files and sketches cost, beside an ordinary edit of a file of the same size."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from random import Random

from benchmarks.measure import verdict
from envfarm.harness.apply.merge import merge
from envfarm.harness.apply.refusals import Refusal
from envfarm.harness.file_tools import MAX_FILE_BYTES

MARKER = "# ... existing code ...\n"
LINES = MAX_FILE_BYTES // 22
MOST_RATIO = 20


def numbered(count: int) -> list[str]:
    return [f"value_{number:07} = {number % 1000:4}\n" for number in range(count)]


def ordinary(count: int) -> tuple[str, str]:
    lines = numbered(count)
    middle = lines[count // 2 :]
    return "".join(lines), f"{MARKER}{middle[0]}new = 1\n{middle[2]}{MARKER}"


def one_line_repeated(count: int) -> tuple[str, str]:
    line = "do_the_same_thing(1)\n"
    return line * count, f"{MARKER}{line}new = 1\n{line}{MARKER}"


def two_lines_at_random(count: int) -> tuple[str, str]:
    lines = Random(0).choices(["do_the_same_thing(1)\n", "do_another_thing(22)\n"], k=count)
    return "".join(lines), "".join([MARKER, *lines[7 : count // 20 : 2], MARKER])


def many_hunks(count: int) -> tuple[str, str]:
    lines = numbered(count)
    hunks = (f"{lines[n]}new = {n}\n{lines[n + 2]}" for n in range(0, count - 3, 80))
    return "".join(lines), MARKER.join(["", *hunks, ""])


def many_hunks_that_fit_often(count: int) -> tuple[str, str]:
    block = numbered(count // 50)
    hunks = (f"{block[n]}new = {n}\n{block[n + 2]}" for n in range(0, len(block) - 3, 4))
    return "".join(block * 50), MARKER.join(["", *hunks, ""])


def shuffled(count: int) -> tuple[str, str]:
    lines = numbered(count)
    sample = Random(0).sample(lines, count // 20)
    return "".join(lines), "".join([lines[0], *sample, lines[-1]])


def long_lines(count: int) -> tuple[str, str]:
    line = "# " + "... " * (count // 8) + "\n"
    return f"a\n{line}" * 40, f"{MARKER}a\n{line[2:]}a\n{MARKER}{' ' * count}x\n"


CASES = [
    one_line_repeated,
    two_lines_at_random,
    many_hunks,
    many_hunks_that_fit_often,
    shuffled,
    long_lines,
]


async def cost(case: Callable[[int], tuple[str, str]], count: int) -> tuple[float, float]:
    """CPU seconds, and the most of them that passed without a turn of the event loop."""
    text, sketch = case(count)
    data, stall = text.encode(), 0.0
    started = time.process_time()
    work = asyncio.ensure_future(asyncio.to_thread(merge, "a.py", data, sketch))
    while not work.done():
        turn = time.process_time()
        await asyncio.wait([work], timeout=0.002)
        stall = max(stall, time.process_time() - turn)
    with suppress(Refusal):
        work.result()
    return time.process_time() - started, stall


def main() -> bool:
    baseline, _ = asyncio.run(cost(ordinary, LINES))
    print(f"An ordinary edit of {MAX_FILE_BYTES >> 20} MiB takes {baseline:.2f} s of CPU")
    met = []
    for case in CASES:
        (tenth, _), (whole, stall) = (asyncio.run(cost(case, n)) for n in (LINES // 10, LINES))
        claim = (
            f"{case.__name__.replace('_', ' ')}: {whole:.2f} s ({whole / baseline:.1f}x),"
            f" {tenth:.2f} s at a tenth of the size; the loop waits {stall * 1000:.0f} ms at most"
        )
        met.append(verdict(claim, whole < MOST_RATIO * baseline and stall < baseline))
    return all(met)
