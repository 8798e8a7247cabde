"""What an export costs as its run grows: `python -m benchmarks.export [EPISODES]`.

Each format is measured at that many episodes and at a tenth of them, and the tables at ten times
both. The record is one group of made-up episodes, whose rows and transcripts are repeated.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random
from typing import NamedTuple

from benchmarks.measure import ENVFARM, verdict
from envfarm.config import RunConfig
from envfarm.episode import Context, Episode, Grade, Group, Score, Segment, Status, ToolCall, Turn
from envfarm.harness.setup import Harness
from envfarm.runs import rows
from envfarm.runs.disk import append_rows
from envfarm.runs.episode_files import files_of
from envfarm.runs.ledger import episode_id, group_id
from envfarm.runs.writer import RunWriter
from envfarm.task import Task

GROUP_SIZE, TURNS, HEARD, SAID = 4, 8, 100, 25
TASK = Task(name="task", instruction="Fix it.", graders=[{"type": "pytest"}])
TRANSCRIPTS = {"atif": "folder", "chat": "chat.jsonl", "tokens": "tokens.jsonl"}
TABLES = {"csv": "table.csv", "parquet": "table.parquet"}


class Cost(NamedTuple):
    seconds: float
    """Of CPU time, so that load changes little."""
    mib: float


def episode(name: str, reward: float) -> Episode:
    random, mask = Random(name), ([False] * HEARD + [True] * SAID) * TURNS
    call = ToolCall(tool="shell", args={"command": "cat a.py"}, output="x = 1\n" * (HEARD // 2))
    segment = Segment(
        token_ids=[random.randrange(50_000) for _ in mask],
        loss_mask=mask,
        logprobs=[-random.random() if is_sampled else 0 for is_sampled in mask],
        versions=[is_sampled - 1 for is_sampled in mask],
    )
    opening = [{"role": "user", "content": TASK.instruction}]
    return Episode(
        id=name,
        task=TASK.name,
        status=Status.FINISHED,
        turns=[Turn(tool_calls=[call], sampled_tokens=SAID)] * TURNS,
        contexts=[Context(tools=Harness().toolbox(TASK).schemas, opening=opening)],
        segments=[segment],
        grades=[Grade(grader="pytest", weight=1, gate=False, score=Score(value=reward))],
        reward=reward,
    )


def write_run(run: Path, episodes: int, with_transcripts: bool) -> None:
    writer = RunWriter(run, RunConfig(tasks="-", policy="hf:model", group_size=GROUP_SIZE))
    name = group_id(rows.Phase.EVAL, None, 0)
    members = [episode(episode_id(name, n), n % 2) for n in range(GROUP_SIZE)]
    writer.add_group(TASK, Group(id=name, task=TASK.name, episodes=members), rows.Phase.EVAL, None)
    writer.finish("finished")
    first = [row.model_dump() for row in rows.read_episodes(run)]
    for number in range(1, episodes // GROUP_SIZE):
        name = group_id(rows.Phase.EVAL, None, number)
        new = [row | {"id": episode_id(name, n), "group": name} for n, row in enumerate(first)]
        append_rows(run / rows.EPISODES, new)
        for row, copy in zip(first, new, strict=True) if with_transcripts else ():
            files_of(run, copy["id"])[0].symlink_to(files_of(run, row["id"])[0])


def cost(run: Path, kind: str, out: Path) -> Cost:
    command = [*ENVFARM, "export", str(run), "--format", kind, "-o", str(out)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(command)} ended with status {process.returncode}")
    shutil.rmtree(out.parent)
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def costs(outputs: dict[str, str], episodes: int) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory() as scratch:
        write_run(run := Path(scratch, "run"), episodes, outputs is TRANSCRIPTS)
        return {kind: cost(run, kind, Path(scratch, "out", out)) for kind, out in outputs.items()}


def main(episodes: int = 10_000) -> bool:
    met = []
    for outputs, size in ((TRANSCRIPTS, episodes), (TABLES, 10 * episodes)):
        tenths, wholes = costs(outputs, size // 10), costs(outputs, size)
        for kind in outputs:
            tenth, whole = tenths[kind], wholes[kind]
            claim = (
                f"{kind}, from {size // 10:,} to {size:,} episodes:"
                f" {tenth.seconds:.1f} to {whole.seconds:.1f} s of CPU,"
                f" {tenth.mib:.0f} to {whole.mib:.0f} MiB"
            )
            holds = whole.seconds <= 11 * tenth.seconds and whole.mib <= 1.2 * tenth.mib
            met.append(verdict(claim, holds))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
