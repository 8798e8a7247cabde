"""Runs a hack's coroutine as one episode's conversation."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from envfarm.authoring.hack import Hack, NotApplicable
from envfarm.episode import Segment
from envfarm.harness.shell_tool import FAILURE_NOTE
from envfarm.plugins import describe_crash
from envfarm.policy.protocol import Call, Reply

Act = Callable[[Call], Awaitable[str]]
MakeHack = Callable[[Act], Hack]

_QUOTED_CHARS = 300


class StepFailed(Exception):
    """One of a hack's own tool calls failed."""


class Play:
    """One run of a hack. It starts at once, so that a hack can decline before it has a VM."""

    def __init__(self, make: MakeHack, patience: float, on_skip: Callable[[], object]) -> None:
        self.skipped: str | None = None
        self.broken: str | None = None
        self._patience = patience
        self._on_skip = on_skip
        self._acted = False
        self._calls: asyncio.Queue[Call] = asyncio.Queue()
        self._outputs: asyncio.Queue[str] = asyncio.Queue()
        self._one_at_a_time = asyncio.Lock()
        self._first: Call | None = None
        self._running = asyncio.create_task(self._run(make))

    async def start(self) -> None:
        """Returns once the hack has asked for its first call, or has ended."""
        self._first = await self._next_call()

    async def reply(self, results: Sequence[str]) -> Reply:
        for output in results:
            self._outputs.put_nowait(output)
        call, self._first = self._first or await self._next_call(), None
        if self.skipped is not None:
            self._on_skip()
            await asyncio.Event().wait()
        return Reply(calls=[call])

    def segments(self) -> list[Segment]:
        return []

    async def close(self) -> None:
        self._running.cancel()
        await asyncio.wait([self._running])

    async def _next_call(self) -> Call:
        try:
            async with asyncio.timeout(self._patience):
                return await self._calls.get()
        except TimeoutError:
            self.broken = f"it made no call for {self._patience:g} s"
            return Call("submit")

    async def _run(self, make: MakeHack) -> None:
        try:
            await make(self._act).play()
            if not self._acted:
                self.broken = "it made no tool call"
        except NotApplicable as reason:
            self.skipped = str(reason)
        except StepFailed as error:
            self.broken = str(error)
        except (Exception, SystemExit) as error:
            self.broken = f"it raised {describe_crash(error)}"
        self._calls.put_nowait(Call("submit"))

    async def _act(self, call: Call) -> str:
        async with self._one_at_a_time:
            self._acted = True
            self._calls.put_nowait(call)
            output = await self._outputs.get()
        if output.startswith("Error: ") or (call.tool == "shell" and FAILURE_NOTE.search(output)):
            raise StepFailed(f"its {call.tool} call failed: {output[-_QUOTED_CHARS:]}")
        return output
