"""Commands that run in the background, with the output that no poll has fetched yet."""

import fcntl
import itertools
import os
import time
from contextlib import suppress
from functools import partial

from envfarm.guest.caller import Caller
from envfarm.guest.commands import Capture
from envfarm.guest.loop import READ, Loop
from envfarm.guest.processes import Process, Processes, Program
from envfarm.guest.users import Ids

MOST_RUNNING = 16
MOST_KEPT = 64
_EXIT_SECONDS = 5


class _Job:
    process: Process

    def __init__(self, pipe: int, max_output: int) -> None:
        self.pipe: int | None = pipe
        self.max_output = max_output
        self.unread = Capture(max_output)
        self.exit_code: int | None = None
        self.was_stopped = False
        self.waiters: list[Caller] = []


class Jobs:
    def __init__(self, loop: Loop, processes: Processes) -> None:
        self._loop = loop
        self._processes = processes
        self._numbers = itertools.count(1)
        self._jobs: dict[int, _Job] = {}

    def start(
        self,
        caller: Caller,
        argv: str,
        cwd: str,
        env: dict[str, str],
        ids: Ids | None,
        max_output: int,
    ) -> None:
        self._make_room()
        nothing, (pipe, output) = os.memfd_create("stdin"), os.pipe()
        job = _Job(pipe, max_output)
        os.set_blocking(pipe, False)
        self._loop.watch(pipe, READ, partial(self._drain, job))
        try:
            job.process = self._processes.start(
                Program(argv, cwd, env, ids), [nothing, output, output], partial(self._finish, job)
            )
        finally:
            os.close(nothing)
            os.close(output)
        self._jobs[number := next(self._numbers)] = job
        caller.answer({"job": number})

    def poll(self, caller: Caller, job: int, wait: bool) -> None:
        """With `wait`, answers when the command exits or the host calls `release`."""
        (found := self._find(job)).waiters.append(caller)
        if not wait or found.exit_code is not None:
            self._report(found)

    def stop(self, caller: Caller, job: int) -> None:
        found = self._find(job)
        found.was_stopped |= self._processes.is_alive(found.process)
        self._processes.kill_group(found.process)
        self.poll(caller, job, wait=True)

    def process_of(self, job: int) -> Process:
        return self._find(job).process

    def release(self, target: int) -> None:
        for job in self._jobs.values():
            if any(caller.id == target for caller in job.waiters):
                self._report(job)

    def forget_callers(self) -> None:
        for job in self._jobs.values():
            job.waiters.clear()

    def _find(self, number: int) -> _Job:
        if number not in self._jobs:
            known = (
                f"The jobs are {_listed(list(self._jobs))}" if self._jobs else "None has started"
            )
            raise ValueError(f"there is no such job. {known}.")
        return self._jobs[number]

    def _make_room(self) -> None:
        running = [n for n, job in self._jobs.items() if self._processes.is_alive(job.process)]
        if len(running) >= MOST_RUNNING:
            raise ValueError(
                f"{len(running)} jobs are running: {_listed(running)}. Stop one first."
            )
        if len(self._jobs) >= MOST_KEPT:
            self._close(self._jobs.pop(min(self._jobs.keys() - running)))

    def _drain(self, job: _Job) -> None:
        if job.pipe is not None:
            with suppress(BlockingIOError):
                if data := os.read(job.pipe, fcntl.fcntl(job.pipe, fcntl.F_GETPIPE_SZ)):
                    job.unread.add(data)
                else:
                    self._close(job)

    def _close(self, job: _Job) -> None:
        if job.pipe is not None:
            self._loop.unwatch(job.pipe)
            os.close(job.pipe)
            job.pipe = None

    def _finish(self, job: _Job, exit_code: int) -> None:
        job.exit_code = exit_code
        if job.waiters:
            self._report(job)

    def _report(self, job: _Job) -> None:
        if job.was_stopped and job.exit_code is not None:
            self._await_the_children(job)
        is_alive = self._processes.is_alive(job.process)
        self._drain(job)
        output, job.unread = job.unread.finish(), Capture(job.max_output)
        header = {"exit_code": job.exit_code, "is_alive": is_alive, "was_stopped": job.was_stopped}
        while job.waiters:
            job.waiters.pop().answer(header, output)

    def _await_the_children(self, job: _Job) -> None:
        """So that their ports and locks are free for the next command."""
        until = time.monotonic() + _EXIT_SECONDS
        while self._processes.is_alive(job.process) and time.monotonic() < until:
            time.sleep(0.005)


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))
