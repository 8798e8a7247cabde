"""Starts and ends the trackers' processes. Only a fault in the user's set-up is ever raised."""

import asyncio
import json
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Self

from envfarm.config.tracking import Tracking
from envfarm.errors import InputError
from envfarm.processes import tethered

_log = logging.getLogger(__name__)

_LOGIN_SECONDS = 30.0
_CLOSING_SECONDS = 20.0
_HASTY_SECONDS = 5.0
_FINISHED_RUN_SECONDS = 120.0
# With these, wandb would ask Kubernetes' API or 8.8.8.8, or use a service with other settings.
_WITHHELD = ("KUBERNETES_SERVICE_HOST", "KAGGLE_KERNEL_RUN_TYPE", "WANDB_SERVICE")


class Trackers:
    """Leave it after `run.json` says how the run ended, since the last results wait for that."""

    def __init__(self, settings: Tracking, run: Path, closing_seconds: float | None = None) -> None:
        self._senders = [_Sender(name, run, settings) for name in settings.trackers]
        self._patience = closing_seconds or _CLOSING_SECONDS

    async def __aenter__(self) -> Self:
        return self

    async def start(self) -> None:
        """Raises `InputError` if a tracker is not installed, or has no key that works."""
        for sender in self._senders:
            await sender.start()
        await asyncio.gather(*(sender.wait_for_login() for sender in self._senders))
        for sender in self._senders:
            if sender.refusal:
                raise InputError(f"tracking.{sender.name}: {sender.refusal}")

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        seconds = _HASTY_SECONDS if kind is asyncio.CancelledError else self._patience
        if self._senders:
            await asyncio.gather(*(sender.close(seconds) for sender in self._senders))


async def send_finished_run(settings: Tracking, run: Path) -> None:
    async with Trackers(settings, run, _FINISHED_RUN_SECONDS) as trackers:
        await trackers.start()


class _Sender:
    def __init__(self, name: str, run: Path, settings: Tracking) -> None:
        self.name = name
        self.refusal: str | None = None
        self._arguments = [name, str(run.absolute()), settings.model_dump_json()]
        self._process: asyncio.subprocess.Process | None = None
        self._has_answered = asyncio.Event()
        self._is_awaited = True
        self._has_warned = False

    async def start(self) -> None:
        environment = {k: v for k, v in os.environ.items() if k not in _WITHHELD}
        # -P, or a file in the current folder could stand in for a library.
        command = [sys.executable, "-P", "-m", "envfarm.tracking.sender", *self._arguments]
        self._process = await asyncio.create_subprocess_exec(
            *tethered(command),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            env=environment | {"WANDB_ERROR_REPORTING": "false"},
            start_new_session=True,
        )
        self._listening = asyncio.create_task(self._listen(self._process))

    async def wait_for_login(self) -> None:
        try:
            await asyncio.wait_for(self._has_answered.wait(), _LOGIN_SECONDS)
        except TimeoutError:
            self._warn(f"no answer in {_LOGIN_SECONDS:g} seconds")
        self._is_awaited = False

    async def close(self, seconds: float) -> None:
        if not (process := self._process):
            return
        assert process.stdin
        process.stdin.close()
        if self._has_warned:
            seconds = min(seconds, _HASTY_SECONDS)
        try:
            await asyncio.wait_for(self._listening, seconds)
        except TimeoutError:
            self._warn(f"not done {seconds:g} seconds after the run")
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _listen(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        async for line in process.stdout:
            kind, text = json.loads(line)
            if kind == "opened":
                _log.info("metrics: %s", text)
            elif kind == "refused" and self._is_awaited:
                self.refusal = text
            elif kind != "ready":
                self._warn(text)
            self._has_answered.set()
        if status := await process.wait():
            self._warn(f"its process ended with status {status}")
        self._has_answered.set()

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning("tracking.%s: may lack metrics until a --resume: %s", self.name, cause)
