"""Runs tests against changed files, each job in a fork of one process that has loaded pytest.

Stdin has the jobs, and the file that the argument names gets a report of each. The parent watches
the clock, so a hang is cut short even if it ignores signals.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import random
import select
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any

import pytest

TESTS, WORKSPACE, LOG = "/tests", "/workspace", "/tmp/probe.log"
PLAIN = (str, bytes, int, float, bool, list, tuple, dict, set, type(None))
OPTIONS = ["-qq", "--tb=native", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
OPTIONS += ["--rootdir", TESTS, "--confcutdir", TESTS, TESTS]


class Tracer:
    """Notes the workspace's functions that are called, and its lines when they first run."""

    def __init__(self) -> None:
        self.paths: dict[str, str | None] = {}
        self.seen: set[tuple[str | None, int]] = set()
        self.lines: list[tuple[str | None, int]] = []
        self.calls: set[tuple[str, int]] = set()

    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        name = frame.f_code.co_filename
        if name not in self.paths:
            real = os.path.realpath(name)
            self.paths[name] = real[len(WORKSPACE) + 1 :] if real.startswith(WORKSPACE) else None
        if not (path := self.paths[name]):
            return None
        if frame.f_code.co_name != "<module>":
            self.calls.add((path, frame.f_code.co_firstlineno))
        return self.on_line

    def on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        line = self.paths[frame.f_code.co_filename], frame.f_lineno
        if event == "line" and line not in self.seen:
            self.seen.add(line)
            self.lines.append(line)
        return self.on_line

    def start(self) -> None:
        threading.settrace(self.on_call)
        sys.settrace(self.on_call)

    def take(self) -> dict[str, Any]:
        found = {"calls": list(self.calls), "lines": self.lines}
        self.calls, self.lines = set(), []
        return found


class Session:
    """The pytest plugin in the fork. It tells the parent of each test as it starts and ends."""

    def __init__(self, job: dict[str, Any], done: set[str], pipe: int) -> None:
        self.job, self.done, self.pipe = job, done, os.fdopen(pipe, "w")
        self.tracer = Tracer()
        self.result: dict[str, Any] = {}

    def tell(self, **row: object) -> None:
        print(json.dumps(row), file=self.pipe, flush=True)

    def pytest_load_initial_conftests(self) -> None:
        for name in [name for name in sys.modules if name.split(".")[0] in self.job["modules"]]:
            del sys.modules[name]
        if self.job["trace"]:
            self.tracer.start()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        session.config.args = [f"{TESTS}/{path}" for path in self.job["paths"]]

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        wanted = set(self.job["limits"] or (item.nodeid for item in items)) - self.done
        items[:] = [item for item in items if item.nodeid in wanted]
        if self.job["reverse"]:
            items.reverse()
        self.tell(loaded=self.tracer.take())

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.tell(start=nodeid)
        self.result = {"passed": True}
        if self.job["trace"]:
            self.tracer.start()

    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> None:
        if call.excinfo and "failure" not in self.result:
            self.result["failure"] = describe(item, call.excinfo.value)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.result["passed"] &= report.passed and not hasattr(report, "wasxfail")

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.tell(end=nodeid, result={**self.result, **self.tracer.take()})


def describe(item: pytest.Item, error: BaseException) -> dict[str, Any]:
    """The error, and the line of the test that met it. No other frame leaves the VM."""
    failure: dict[str, Any] = {"type": type(error).__name__}
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_name != getattr(item, "originalname", None):
        entry = entry.tb_next
    if entry:
        path = os.path.relpath(entry.tb_frame.f_code.co_filename, TESTS)
        failure.update(path=path, line=entry.tb_lineno)
    variables = list(entry.tb_frame.f_locals.items())[:50] if entry else []
    # The changed code may have broken any of these.
    with contextlib.suppress(Exception):
        failure["message"] = encodable(str(error))
        values = getattr(getattr(item, "callspec", None), "params", {})
        failure["values"] = {name: encodable(repr(value)) for name, value in values.items()}
        failure["variables"] = {n: encodable(repr(v)) for n, v in variables if type(v) in PLAIN}
        owner = getattr(item, "cls", None)
        members = ((name, getattr(owner, name)) for name in dir(owner) if name[0] != "_")
        aliased = [(name, m) for name, m in members if getattr(m, "__name__", name) != name]
        failure["aliases"] = {name: member.__name__ for name, member in aliased}
        failure["homes"] = {m.__name__: str(getattr(m, "__module__", "")) for _, m in aliased}
    return failure


def encodable(text: str) -> str:
    return text[:1000].encode(errors="replace").decode()


def run_child(job: dict[str, Any], done: set[str], pipe: int) -> None:
    os.setsid()
    log = os.open(LOG, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        pytest.main(OPTIONS, [Session(job, done, pipe)])
        sys.stdout.flush()
    finally:
        os._exit(0)


def watch(job: dict[str, Any], pipe: int, report: dict[str, Any]) -> str | None:
    """Fills the report. Returns the test that hung or crashed, if one did."""
    test, began, pending = None, time.monotonic(), b""
    while True:
        limit = (job["limits"] or {}).get(test, job["seconds"])
        if not select.select([pipe], [], [], limit)[0]:
            report["hung"] = True
            return test
        if not (data := os.read(pipe, 1 << 16)):
            return test
        *lines, pending = (pending + data).split(b"\n")
        for row in map(json.loads, lines):
            seconds, began, test = time.monotonic() - began, time.monotonic(), row.get("start")
            if "loaded" in row:
                report.setdefault("loading", {**row["loaded"], "seconds": seconds})
            elif "end" in row:
                report["tests"][row["end"]] = {**row["result"], "seconds": seconds}


def run_tests(job: dict[str, Any]) -> dict[str, Any]:
    report: dict[str, Any] = {"tests": {}}
    while True:
        reader, writer = os.pipe()
        if not (child := os.fork()):
            run_child(job, set(report["tests"]), writer)
        os.close(writer)
        lost = watch(job, reader, report)
        if report.get("hung") or lost:
            os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        with contextlib.suppress(OSError):
            os.killpg(child, signal.SIGKILL)
        os.close(reader)
        if not lost or job["files"]:
            with open(LOG, errors="replace") as log:
                return {**report, "output": log.read()[-2000:]}
        report["tests"][lost], report["hung"] = {"passed": False}, False


def swap(path: str, data: bytes) -> bytes:
    with open(f"{WORKSPACE}/{path}", "rb+") as file:
        old = file.read()
        file.seek(0)
        file.write(data)
        file.truncate()
    # Bytecode is trusted if the size and the second match.
    os.utime(f"{WORKSPACE}/{path}", (0, random.randrange(1 << 30)))
    return old


def main() -> None:
    reports, output = [], sys.argv.pop()
    del sys.path[0]
    for job in json.load(sys.stdin):
        old = {path: swap(path, base64.b64decode(data)) for path, data in job["files"].items()}
        reports.append(run_tests(job))
        for path, data in old.items():
            swap(path, data)
    with open(output, "w") as file:
        json.dump(reports, file)


if __name__ == "__main__":
    main()
