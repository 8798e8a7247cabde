"""The gates that need no traffic. They run envfarm's own commands, in other processes."""

import asyncio
import re
import shutil
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from envfarm.config import RunConfig
from envfarm.config.release import ReleaseConfig
from envfarm.errors import FarmError, InputError
from envfarm.formats.config_file import Override, load_config
from envfarm.processes import tethered
from envfarm.release import checks
from envfarm.release.checks import RISK
from envfarm.release.line import Verdict
from envfarm.runs.comparison import compare
from envfarm.runs.disk import flush
from envfarm.runs.origin import checksums, model_files
from envfarm.runs.reader import read_facts
from envfarm.runs.releases import Check
from envfarm.runs.rows import EPISODES, EpisodeRow, read_episodes
from envfarm.runs.writer import versions

QUANTIZED, EVALUATION = "quantized", "evaluation"

_STOP_SECONDS = 20
_HOSTS_FAULT = re.compile(
    r"out of memory|MemoryError|allocate memory|no space left|too many open|is closed", re.I
)


def blame(message: str, spec: str = "") -> Verdict:
    """A failure is the model's if it names the model's files or its sampler, and no shortage."""
    names_it = bool(spec) and spec.removeprefix("hf:") in message
    is_own = names_it or message.startswith("the hf sampler failed")
    return Verdict("fail" if is_own and not _HOSTS_FAULT.search(message) else "stalled", message)


def check_evaluation(file: Path) -> None:
    if load_config(RunConfig, file, [Override("", "policy", "noop")]).train:
        raise InputError(f"{file}: train: an evaluation has no [train] table")


async def quantize(home: Path, model: Path, format_: str) -> Verdict:
    if (home / QUANTIZED).exists():
        return Verdict("pass", "it was quantized earlier")
    draft = home / f".{QUANTIZED}"
    await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
    draft.mkdir()
    words = ["weights", "quantize", str(model), "--format", format_, "-o", f"{draft}/out"]
    if error := await _envfarm(words, home / f"{QUANTIZED}.log"):
        return blame(error, str(model))
    await asyncio.to_thread(flush, draft.rglob("*"))
    (draft / "out").rename(home / QUANTIZED)
    await asyncio.to_thread(shutil.rmtree, draft)
    return Verdict("pass", f"it was quantized to {format_}")


class Evaluation:
    """One model's run on the held-out tasks."""

    def __init__(self, home: Path, spec: str, config: ReleaseConfig, server: str) -> None:
        self.spec, self._run = spec, home / EVALUATION
        self._words = ["run", f"{config.evaluation}", "--policy", spec, "--out", str(self._run)]
        self._words += ["--resume", *["--set", f"sampling.yield_to={server}"] * config.scavenge]
        self.rows: list[EpisodeRow] = []

    async def complete(self) -> str | None:
        """Runs what is still to run. Returns why it failed, if it did."""
        self._run.parent.mkdir(exist_ok=True)
        error = await _envfarm(self._words, self._run.with_suffix(".log"))
        # Further on, a message may quote what a model wrote.
        if error and error.startswith(f"{self._run}: cannot be resumed"):
            return await self.repeat()
        has_rows = (self._run / EPISODES).exists()
        self.rows = await asyncio.to_thread(list, read_episodes(self._run)) if has_rows else []
        return error

    async def repeat(self) -> str | None:
        await asyncio.to_thread(shutil.rmtree, self._run)
        return await self.complete()

    def is_stale_beside(self, other: "Evaluation") -> bool:
        """A resume checks only the config of a finished run."""
        facts = read_facts(self._run)
        files = model_files(self.spec.removeprefix("hf:"))
        now = checksums(files, facts.origin, threading.Event())
        has_changed = any(
            name in now and now[name].crc != old.crc for name, old in facts.origin.items()
        )
        installed = (
            facts.resumes[-1]["versions"] if facts.resumes else facts.versions
        ) == versions()
        return has_changed or not installed or _tasks(self.rows) != _tasks(other.rows)


async def evaluate(ours: Evaluation, theirs: Evaluation, config: ReleaseConfig) -> Verdict:
    if error := await ours.complete():
        failures = [row.error or "" for row in ours.rows if row.reward is None]
        own = [cause for cause in failures if blame(cause, ours.spec).kind == "fail"]
        if 2 * len(own) > len(failures):
            return Verdict("fail", f"it failed in {len(own)} episodes: {own[-1]}")
        return blame(error, ours.spec)
    _require(await theirs.complete())
    if await asyncio.to_thread(theirs.is_stale_beside, ours):
        _require(await theirs.repeat())
    if _tasks(ours.rows) != _tasks(theirs.rows):
        await ours.repeat()
        return Verdict("stalled", "the tasks changed between the two evaluations")
    return await asyncio.to_thread(judge, ours.rows, theirs.rows, config)


def judge(
    ours: Sequence[EpisodeRow], theirs: Sequence[EpisodeRow], config: ReleaseConfig
) -> Verdict:
    """An error has no reward, and counts against a model only if its own sampler failed."""
    if not (pairs := compare(ours, theirs).pairs):
        return Verdict("undecided", "no held-out task was scored for both models")
    rewards = [pair.reward for pair in pairs], [pair.other_reward for pair in pairs]
    evidence = [checks.paired("held-out reward", rewards, -config.margin, True)]
    failures = _by_task(ours, _has_failed), _by_task(theirs, _has_failed)
    errors = checks.paired("error rate", failures, config.error_margin, False)
    # With no failure, the live gates settle it: here that would take more tasks than the reward.
    evidence.append(errors if any(failures[0]) or errors.verdict == "pass" else _noted(errors))
    if all(paces := (_by_task(ours, _pace), _by_task(theirs, _pace))):
        # The two ran at different times, under different loads.
        pace = checks.tail_latency("time per token", paces, config.slowdown, RISK, config.tail)
        evidence.append(_noted(pace))
    if failed := [check.measure for check in evidence if check.verdict == "fail"]:
        return Verdict("fail", f"it failed on {' and '.join(failed)}", evidence)
    if unsure := [check.measure for check in evidence if check.verdict == "open"]:
        reason = f"{len(pairs)} tasks were too few to settle its {' and '.join(unsure)}"
        return Verdict("undecided", reason, evidence)
    return Verdict("pass", "it passed on the held-out tasks", evidence)


def _by_task(
    rows: Sequence[EpisodeRow], measure: Callable[[EpisodeRow], float | None]
) -> list[float]:
    by_task = defaultdict(list)
    for row in rows:
        if (value := measure(row)) is not None:
            by_task[row.task].append(value)
    return [fmean(by_task[task]) for task in sorted(by_task)]


def _has_failed(row: EpisodeRow) -> bool:
    return blame(row.error or "").kind == "fail"


def _pace(row: EpisodeRow) -> float | None:
    seconds = row.seconds.get("model")
    return seconds / row.sampled_tokens if seconds and row.sampled_tokens else None


def _noted(check: Check) -> Check:
    return check.model_copy(update={"verdict": "noted"})


def _tasks(rows: Sequence[EpisodeRow]) -> set[tuple[str, str | None]]:
    return {(row.task, row.task_digest) for row in rows}


def _require(error: str | None) -> None:
    if error:
        raise FarmError(f"the current model's evaluation failed: {error}")


async def _envfarm(words: list[str], log: Path) -> str | None:
    """Its error, if it fails. Keys reach it through the environment alone."""
    argv = ["nice", sys.executable, "-P", "-m", "envfarm", *words]
    with log.open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            *tethered(argv),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is for the server, which passes it on.
        )
    try:
        status = await process.wait()
    except asyncio.CancelledError:
        await _stop(process)
        raise
    if not status:
        return None
    errors = re.findall(r"^error: (.*)", log.read_text(errors="replace"), re.MULTILINE)
    return errors[-1] if errors else f"`envfarm {words[0]}` ended with status {status}; see {log}"


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
        try:
            async with asyncio.timeout(_STOP_SECONDS):
                await process.wait()
        except TimeoutError:
            process.kill()
            await process.wait()
