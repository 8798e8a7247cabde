"""Runs a user's own agent program in a VM, in place of the agent loop.

The program works on the VM's CPU slots and against the time limit. While the model has a request
of its, it has neither, and it is frozen if the guest finds that it is only waiting.
"""

import asyncio
from contextlib import suppress
from functools import partial

from pydantic import BaseModel, Field

from envfarm.episode import AgentExit, Context, Segment, Stop, Turn
from envfarm.errors import FarmError, GuestError, PolicyError, StartError
from envfarm.farm.hatch import ADDRESS, Hatch, open_hatch
from envfarm.farm.line import ANSWER_SECONDS, parse
from envfarm.farm.vm import VM
from envfarm.guest.protocol import Header, Reply
from envfarm.harness.model_calls import ModelCalls
from envfarm.serving.recording import Recording

INSTRUCTION_FILE = "/run/agent/instruction.md"
# Linux passes at most 128 KiB in one variable.
_MOST_VARIABLE_BYTES = 120_000
_OUTPUT_BYTES = 16 << 10
_LAST_WORDS_CHARS = 1000
_FIRST_LOOK_SECONDS, _LAST_LOOK_SECONDS = 0.02, 2.0
_DELIVERY_SECONDS = 1.0


class _Started(BaseModel, strict=True):
    job: int = Field(ge=0, lt=2**63)


class _Exited(BaseModel, strict=True):
    exit_code: int = Field(ge=0, le=255)


class HostedAgent:
    """One episode's program. Its fields hold what happened, even if `run` raised."""

    _hatch: Hatch
    _job: int
    _exited: asyncio.Task[Reply]

    def __init__(
        self, command: str, instruction: str, vm: VM, recording: Recording, seconds: float
    ) -> None:
        self.vm = vm
        self.stop: Stop | None = None
        self.exit = AgentExit()
        self._command, self._instruction, self._seconds = command, instruction, seconds
        self._link, self._recording = vm.link, recording
        self._calls = ModelCalls(recording, self._settle, self._on_call)
        self._news: asyncio.Future[None] = asyncio.Future()
        self._answers = 0

    @property
    def turns(self) -> list[Turn]:
        return self._recording.turns

    @property
    def contexts(self) -> list[Context]:
        return self._recording.contexts

    @property
    def model_seconds(self) -> float:
        return self._recording.model_seconds

    def segments(self) -> list[Segment]:
        return self._recording.segments()

    async def run(self) -> None:
        # It brings aiohttp, which would slow the start of every run.
        from envfarm.serving.connections import serve_connection

        try:
            async with open_hatch(self._link, partial(serve_connection, self._calls)) as hatch:
                self._hatch = hatch
                how = await self._host()
            # An agent that gave up on a dead engine must not be scored.
            if self._calls.running:
                await asyncio.wait(self._calls.running)
        except (GuestError, OSError) as error:
            self.stop, how = Stop.GUEST_LOST, f"lost its VM ({error})"
        finally:
            await self._calls.close()
        if self._recording.failure:
            raise self._recording.failure
        if self._calls.lost_to_a_hold and self.exit.status is not None:
            raise PolicyError("the agent gave up a request while the run yielded")
        if self._calls.late and self.exit.status:
            raise PolicyError("the agent failed on an answer that was late as the run yielded")
        if not self.turns:
            said = self.exit.output.strip()[-_LAST_WORDS_CHARS:]
            words = f"its output ends: {said}" if said else "it printed nothing"
            raise StartError(f"the agent {how} before the model had answered it; {words}")
        self.stop = self.stop or self._recording.stop or Stop.SUBMITTED

    async def _host(self) -> str:
        """Says how the program ended."""
        try:
            await self._supervise()
            if by_itself := self._exited.done():
                self._recording.hang_up()
            else:
                await self._kill()
            header, output = self._exited.result()
        finally:
            if hasattr(self, "_exited"):
                self._exited.cancel()
                await asyncio.gather(self._exited, return_exceptions=True)
        status = parse(_Exited, header).exit_code if by_itself else None
        text = output[-2 * _OUTPUT_BYTES :].decode(errors="replace")
        self.exit = AgentExit(status=status, output=text)
        if by_itself:
            return f"exited with {status}"
        return f"took over {self._seconds:g} s" if self.stop else "was refused too often"

    async def _supervise(self) -> None:
        async with self._link.residence.working():
            await self._start()
            deadline = self._link.busy_seconds + self._seconds
            await self._let_it_work(deadline)
        while not self._is_over:
            await self._await_an_answer()
            if not self._is_over:
                async with self._link.residence.working():
                    await self._link.tell("thaw_job")
                    await self._let_it_work(deadline)

    async def _settle(self) -> None:
        """The model has said nothing yet, so no process is of its making."""
        await self._link.tell("settle_job", job=self._job)

    async def _start(self) -> None:
        instruction = self._instruction.encode(errors="replace")
        await self.vm.as_root().write(INSTRUCTION_FILE, instruction)
        url = f"http://{ADDRESS}:{self._hatch.port}/v1"
        env = {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "OPENAI_API_KEY": "unused"}
        env["ENVFARM_INSTRUCTION_FILE"] = INSTRUCTION_FILE
        if len(instruction) <= _MOST_VARIABLE_BYTES and b"\0" not in instruction:
            env["ENVFARM_INSTRUCTION"] = instruction.decode()
        program = {"argv": self._command, "cwd": self.vm.workspace, "max_output": _OUTPUT_BYTES}
        request: Header = program | self._link.context.for_program(env)
        self._job = parse(_Started, (await self._link.call("start_job", **request))[0]).job
        self._exited = asyncio.create_task(self._link.poll("poll_job", job=self._job, wait=True))
        self._exited.add_done_callback(lambda _: self._notify())

    async def _let_it_work(self, deadline: float) -> None:
        while not (self._is_over or self._calls.running):
            if (left := deadline - self._link.busy_seconds) > 0:
                await self._link.attend(self._next_news(), left)
            else:
                self.stop = Stop.TIME_LIMIT

    async def _await_an_answer(self) -> None:
        answers, freezing = self._answers, asyncio.create_task(self._freeze())
        try:
            while self._calls.running and self._answers == answers and not self._is_over:
                await self._next_news()
        finally:
            freezing.cancel()
            await asyncio.wait([freezing])
        if not self._is_over:
            # A client that has hung up is sent nothing.
            with suppress(TimeoutError):
                async with asyncio.timeout(_DELIVERY_SECONDS):
                    await self._hatch.answered.wait()

    async def _freeze(self) -> None:
        """A guest that fails here is found out by the next call."""
        pause = _FIRST_LOOK_SECONDS
        with suppress(GuestError, FarmError, OSError):
            while True:
                await asyncio.sleep(pause)
                if (await self._link.poll("freeze_job", job=self._job))[0].get("frozen"):
                    return
                pause = min(2 * pause, _LAST_LOOK_SECONDS)

    async def _kill(self) -> None:
        if self.stop:
            self._recording.close()
        await self._link.call("end_job", job=self._job)
        await self._link.attend(self._exited, ANSWER_SECONDS)
        if not self._exited.done():
            raise GuestError("the agent could not be ended")

    @property
    def _is_over(self) -> bool:
        return bool(self.stop) or self._exited.done() or self._recording.ended.is_set()

    def _on_call(self, has_ended: bool) -> None:
        if has_ended:
            self._answers += 1
            self._hatch.answered.clear()
        self._notify()

    def _notify(self) -> None:
        if not self._news.done():
            self._news.set_result(None)

    def _next_news(self) -> asyncio.Future[None]:
        self._news = asyncio.Future()
        return self._news
