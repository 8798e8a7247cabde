"""Runs a coroutine so that Ctrl-C, SIGTERM and a closed terminal all wind it down in order."""

import asyncio
import os
import signal
import time
from collections.abc import Coroutine
from typing import Any

from envfarm.farm.hangs import GraderThreads

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Wrappers such as `timeout` deliver one signal twice.
_ECHO_SECONDS = 1.0


def run_until_signal(work: Coroutine[Any, Any, None]) -> int:
    """The exit status: 0, or 128 plus the signal's number."""
    return asyncio.run(_supervise(work))


async def _supervise(work: Coroutine[Any, Any, None]) -> int:
    loop, task = asyncio.get_running_loop(), asyncio.create_task(work)
    loop.set_default_executor(GraderThreads())
    status, asked_at = 0, 0.0

    def stop(number: int) -> None:
        nonlocal status, asked_at
        if not status:
            status, asked_at = 128 + number, time.monotonic()
            task.cancel()
        elif time.monotonic() - asked_at > _ECHO_SECONDS:
            # Asked again, so leave at once. The kernel ends the VMs.
            os._exit(status)

    for number in _SIGNALS:
        # Under nohup, a hang-up is meant to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, stop, number)
    try:
        await task
    except asyncio.CancelledError:
        if not status:
            raise
    return status
