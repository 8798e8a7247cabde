"""How soon the viewer's first page appears, and how quickly it filters and searches.

python -m benchmarks.viewer [--episodes N]

The baseline is a new Python process that passes each row of the same file to `json.loads`.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.measure import ENVFARM, verdict

_BASELINE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"
_GROUP, _STEP, _TASKS, _DISTINCT = 8, 256, 2000, 1000
_ROUNDS = 3
_WHOLE = "a.tile[data-key='Worth a look']"


class Opening(NamedTuple):
    """Seconds from the start of the command, and its memory."""

    url: float
    curves: float
    whole: float
    cpu: float
    baseline: float
    mib: float


def _row(number: int, chance: random.Random) -> dict[str, Any]:
    group, step = number // _GROUP, number // _STEP + 1
    name = f"train-{step:05}-{group % (_STEP // _GROUP):04}"
    is_error = chance.random() < 0.01
    reward = None if is_error else float(chance.random() < 0.5)
    return {
        "id": f"{name}-{number % _GROUP:03}",
        "task": f"task-{group % _TASKS:04}",
        "status": "error" if is_error else "finished",
        "reward": reward,
        "training_reward": reward and reward - chance.random() / 50,
        "phase": "train",
        "step": step,
        "group": name,
        "stop": None if is_error else "submitted",
        "turns": 8,
        "sampled_tokens": chance.randrange(200, 4000),
        "retries": 0,
        "error": f"VM {chance.getrandbits(32):08x} was killed" if is_error else None,
        "seconds": {
            s: round(chance.random() * 9, 3) for s in ("restore", "model", "tools", "grading")
        },
        "task_digest": f"{group % _TASKS:016x}",
        "scores": {} if is_error else {"pytest": reward, "rubric": 0.5},
        "flags": ["disagreement"] if chance.random() < 0.005 else [],
    }


def _transcript(number: int) -> str:
    output = "a line of a test's output\n" * 40 + "needle" * (number == _DISTINCT - 1)
    turn = {"tool_calls": [{"tool": "shell", "args": {"command": "pytest"}, "output": output}]}
    return json.dumps(
        {"format": 1, "id": "", "task": "", "status": "finished", "turns": [turn] * 8}
    )


def make_run(run: Path, episodes: int, *, with_transcripts: bool) -> Path:
    """To spare the disk, the transcripts are hard links to a thousand of about 9 KB."""
    (run / "transcripts").mkdir(parents=True)
    (run / "submissions").mkdir()
    (run / "run.json").write_text(json.dumps({"format": 1, "status": "finished", "config": {}}))
    chance, originals = random.Random(0), list[Path]()
    with (run / "episodes.jsonl").open("w") as file:
        for number in range(episodes):
            file.write(json.dumps(row := _row(number, chance)) + "\n")
            if with_transcripts:
                path = run / "transcripts" / f"{row['id']}.json"
                if number < _DISTINCT:
                    path.write_text(_transcript(number))
                    originals.append(path)
                else:
                    os.link(originals[number % _DISTINCT], path)
    names = ("reward_mean", "entropy", "mismatch_kl", "wait_seconds", "train_seconds")
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, episodes // _STEP + 1):
            file.write(json.dumps({"step": step} | {n: chance.random() for n in names}) + "\n")
    return run


@contextmanager
def _opened(browser: Browser, run: Path) -> Iterator[tuple[Page, Opening]]:
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", _BASELINE, run / "episodes.jsonl"], check=True)
    baseline = time.monotonic() - began
    page = browser.new_page()
    page.set_default_timeout(300_000)
    began = time.monotonic()
    argv = [*ENVFARM, "view", str(run)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            assert server.stdout
            url = server.stdout.readline().decode().strip()
            announced = time.monotonic() - began
            page.goto(url, wait_until="commit")
            curves, whole = (_until(page, each) - began for each in (".plot", _WHOLE))
            process = psutil.Process(server.pid)
            cpu, mib = sum(process.cpu_times()[:2]), process.memory_info().rss / 2**20
            yield page, Opening(announced, curves, whole, cpu, baseline, mib)
        finally:
            page.close()
            server.terminate()


def _until(page: Page, selector: str) -> float:
    # Playwright's wait for a selector looks ever more seldom.
    page.wait_for_function("selector => document.querySelector(selector)", arg=selector, polling=20)
    return time.monotonic()


def _visit(page: Page, fragment: str) -> float:
    began = time.monotonic()
    page.evaluate("fragment => { location.hash = fragment }", fragment)
    return _until(page, f"main[data-drawn='{fragment}']") - began


def _use(page: Page) -> float:
    """The longest that any step but the whole search took."""
    began = time.monotonic()
    page.reload(wait_until="commit")
    waits = {"the first page, from a server that is up": _until(page, _WHOLE) - began}
    for query in ("", "?task=task-01*&reward=%3C1", "?sort=-sampled_tokens"):
        waits[f"episodes{query}"] = _visit(page, f"#/episodes{query}")
    waits["a group"] = _visit(page, "#/group/train-00001-0000")
    began = time.monotonic()
    waits["a search's first results"] = _visit(page, "#/episodes?text=needle")
    _until(page, ".card-head:not(:has(.progress))")
    print(f"  the whole search: {time.monotonic() - began:.1f} s, {page.inner_text('h2')}")
    _visit(page, "#/episodes?text=nowhere")
    waits["a filter, in the middle of a search"] = _visit(page, "#/episodes?status=error")
    for name, seconds in waits.items():
        print(f"  {name}: {seconds:.2f} s")
    return max(waits.values())


def _report(browser: Browser, run: Path) -> float:
    began, path = time.monotonic(), run.with_suffix(".html")
    subprocess.run([*ENVFARM, "view", run, "--html", path], check=True, capture_output=True)
    written, page = time.monotonic() - began, browser.new_page()
    began = time.monotonic()
    page.goto(path.as_uri(), wait_until="commit")
    opened, mib = _until(page, _WHOLE) - began, path.stat().st_size / 2**20
    page.close()
    print(f"  --html: {mib:.0f} MiB, written in {written:.1f} s, opens in {opened:.2f} s")
    return opened


def _show(episodes: int, opening: Opening) -> None:
    print(
        f"{episodes:,} episodes, from the start of the command: URL {opening.url:.2f} s, curves"
        f" {opening.curves:.2f} s, every figure {opening.whole:.2f} s, which is"
        f" {opening.whole / opening.baseline:.1f} times the baseline's {opening.baseline:.2f} s;"
        f" {opening.cpu:.2f} s of CPU, {opening.mib:.0f} MiB"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    episodes = parser.parse_args().episodes
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        run = make_run(Path(scratch, "usual"), episodes, with_transcripts=True)
        openings = []
        for number in range(1, _ROUNDS + 1):
            with _opened(browser, run) as (page, opening):
                openings.append(opening)
                if number == _ROUNDS:
                    usual = Opening(*map(median, zip(*openings, strict=True)))
                    _show(episodes, usual)
                    longest = _use(page)
        report = _report(browser, run)
        run = make_run(Path(scratch, "large"), 10 * episodes, with_transcripts=False)
        with _opened(browser, run) as (_, large):
            _show(10 * episodes, large)
    claims = {
        "the first page is whole within 2 s of the command's start": usual.whole <= 2,
        "and within 5 times the baseline": usual.whole <= 5 * usual.baseline,
        "no view or filter takes over 1.5 times the baseline": longest <= 1.5 * usual.baseline,
        "the report opens within 3 times the baseline": report <= 3 * usual.baseline,
        "ten times the episodes take at most 10 times the CPU": large.cpu <= 10 * usual.cpu,
        "and at most 10 times the memory": large.mib <= 10 * usual.mib,
    }
    met = [verdict(*claim) for claim in claims.items()]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
