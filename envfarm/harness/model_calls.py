"""The requests that an agent program has with its model."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import replace

from envfarm import yielding
from envfarm.policy.responder import ChatRequest, Listener, Origin, Response
from envfarm.serving.recording import Recording

_MOST_ABANDONED = 8
# No shorter hold is taken for the cause, or a process of the policy's could escape its grading.
LONG_HOLD_SECONDS = 10.0
# Longer, since with no request given up, the agent may well have failed for a reason of its own.
LATE_SECONDS = 60.0


class ModelCalls:
    """A `Responder`. A request outlives a client that gives up on it, and a retry gets its answer.

    So a slow engine costs an impatient client no turn, and does not change what is sampled.
    """

    def __init__(
        self,
        recording: Recording,
        before_the_first: Callable[[], Awaitable[None]],
        on_change: Callable[[bool], None],
    ) -> None:
        """`on_change` is called as a request starts, and with True as one ends."""
        self.running: set[asyncio.Task[Response]] = set()
        self._recording = recording
        self._before_the_first: Callable[[], Awaitable[None]] | None = before_the_first
        self._on_change = on_change
        self._abandoned: dict[bytes, asyncio.Task[Response]] = {}
        self._hold = yielding.hold()
        self.lost_to_a_hold: set[bytes] = set()
        """The requests that a client gave up while the run yielded, and has not sent again."""
        self.late: dict[bytes, asyncio.Task[Response]] = {}
        """The last answer, if it was held for long. A frozen client gives up only on waking."""

    async def chat(self, request: ChatRequest, listener: Listener | None = None) -> Response:
        """Gives no pieces, as each would wake the VM."""
        if prepare := self._before_the_first:
            self._before_the_first = None
            await prepare()
        earlier = None
        if self._abandoned or self.late:
            earlier = self._abandoned.pop(key := _key(request), None) or self.late.pop(key, None)
        call = earlier or self._ask(request)
        held = self._hold.seconds
        try:
            await asyncio.wait([call])
        except asyncio.CancelledError:
            if self._hold.seconds - held >= LONG_HOLD_SECONDS:
                self.lost_to_a_hold.add(_key(request))
            if len(self._abandoned) < _MOST_ABANDONED and _key(request) not in self._abandoned:
                self._abandoned[_key(request)] = call
            else:
                call.cancel()
            raise
        self.late = {_key(request): call} if self._hold.seconds - held >= LATE_SECONDS else {}
        if self.lost_to_a_hold:
            self.lost_to_a_hold.discard(_key(request))
        if self._recording.ended.is_set():
            # The program is about to be killed. What it did on hearing so would be a race.
            await asyncio.Future()
        return call.result()

    async def close(self) -> None:
        self._recording.close()
        await asyncio.gather(*self.running, return_exceptions=True)

    def _ask(self, request: ChatRequest) -> asyncio.Task[Response]:
        self.running.add(call := asyncio.create_task(self._recording.chat(request)))
        call.add_done_callback(self._on_done)
        self._on_change(False)
        return call

    def _on_done(self, call: asyncio.Task[Response]) -> None:
        self.running.remove(call)
        if not call.cancelled():
            # Its client may be gone, and the recording has noted what matters of it.
            call.exception()
        self._on_change(True)


def _key(request: ChatRequest) -> bytes:
    """A retry has an origin of its own."""
    return hashlib.sha256(ascii(replace(request, origin=Origin())).encode()).digest()
