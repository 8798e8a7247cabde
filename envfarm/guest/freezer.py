"""Holds a user's agent still while it waits for its model, so that its machine can be parked.

It is thawed only once its answer is there to read, so a read that timed out meanwhile succeeds.
"""

import os
import signal
from contextlib import suppress

from envfarm.guest.caller import Immediate
from envfarm.guest.groups import Groups
from envfarm.guest.jobs import Jobs
from envfarm.guest.processes import Processes
from envfarm.guest.protocol import Reply

_AT_WORK = (b"R", b"D")


class Freezer:
    """Made while /proc is that of the agent's own PID namespace."""

    def __init__(self, jobs: Jobs, processes: Processes, groups: Groups) -> None:
        self._jobs, self._processes, self._groups = jobs, processes, groups
        self._proc = os.open("/proc", os.O_DIRECTORY)
        self._own: set[int] | None = None
        self.immediate: dict[str, Immediate] = {
            "settle_job": self._settle,
            "freeze_job": self._freeze,
            "thaw_job": self._thaw,
            "end_job": self._end,
        }

    def _settle(self, job: int) -> Reply:
        """What runs now is the program itself. What starts later may be a model's doing."""
        self._own = self._members(job)
        return {}, b""

    def _freeze(self, job: int) -> Reply:
        members = self._members(job)
        if members and members <= (self._own or set()) and not any(map(self._works, members)):
            self._processes.frozen = self._jobs.process_of(job).group
            self._groups.freeze(self._processes.frozen, True)
        return {"frozen": self._processes.frozen is not None}, b""

    def _thaw(self) -> Reply:
        group, self._processes.frozen = self._processes.frozen, None
        if group is not None:
            with suppress(FileNotFoundError):
                self._groups.freeze(group, False)
        return {}, b""

    def _end(self, job: int) -> Reply:
        """Ends the program itself. What it started for its model lives on."""
        members = self._members(job)
        self._processes.signal(self._jobs.process_of(job), signal.SIGKILL)
        # Parents first, so that none goes on to its next command.
        for pid in sorted(members if self._own is None else members & self._own):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return self._thaw()

    def _members(self, job: int) -> set[int]:
        try:
            return self._groups.members(self._jobs.process_of(job).group)
        except FileNotFoundError:
            return set()

    def _works(self, pid: int) -> bool:
        try:
            threads = os.open(f"{pid}/task", os.O_DIRECTORY, dir_fd=self._proc)
            try:
                return any(_state(name, threads) in _AT_WORK for name in os.listdir(threads))
            finally:
                os.close(threads)
        except OSError:
            return True


def _state(thread: str, threads: int) -> bytes:
    with open(os.open(f"{thread}/stat", os.O_RDONLY, dir_fd=threads), "rb", 0) as file:
        return file.read().rpartition(b") ")[2][:1]
