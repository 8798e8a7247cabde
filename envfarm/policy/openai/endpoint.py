"""Posts requests to one server, within its limits, and tries again when that may help."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any

import aiohttp

from envfarm.config.api import ServerConfig
from envfarm.errors import ModelError
from envfarm.policy.chat import Usage
from envfarm.policy.openai.address import find_address
from envfarm.policy.openai.complaint import Complaint, read_complaint
from envfarm.policy.openai.waiting import Pace, backoff, retry_after
from envfarm.policy.openai.wire import ChatResponse, estimate_tokens, read_response

MAX_REPLY_BYTES = 16 << 20
MAX_WAIT_SECONDS = 600

_SHOWN_CHARS = 300
_REACH_SECONDS = 20


class Rejected(ModelError):
    """The server will not take this request, however often it is sent."""

    def __init__(self, message: str, complaint: Complaint) -> None:
        super().__init__(message)
        self.complaint = complaint


class GaveUp(ModelError):
    """No try got through. `status` is that of the last, if the server answered it."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class _Transient(Exception):
    def __init__(self, message: str, wait: float | None = None, status: int | None = None) -> None:
        super().__init__(message)
        self.wait = wait
        self.status = status


class Endpoint:
    def __init__(self, config: ServerConfig) -> None:
        self.address = find_address(config)
        self.usage = Usage()
        self.answers = 0
        self._config = config
        self._slots = asyncio.Semaphore(config.concurrency) if config.concurrency else nullcontext()
        self._pace = Pace(config.requests_per_minute, config.tokens_per_minute)
        self._session: aiohttp.ClientSession | None = None

    async def open(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            # A compressed reply could outgrow its limit before it was counted.
            headers=self.address.headers | {"Accept-Encoding": "identity"},
            auto_decompress=False,
        )

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def reach(self) -> None:
        """Raises if no connection can be made. It asks the model nothing, so it costs nothing."""
        assert self._session
        timeout = aiohttp.ClientTimeout(connect=_REACH_SECONDS, sock_read=1)
        with suppress(aiohttp.ClientError):
            try:
                head = self._session.head(
                    self.address.url, proxy=self.address.proxy, timeout=timeout
                )
                (await head).close()
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
                raise ModelError(self._say(f"cannot be reached: {_cause(error)}")) from None

    async def post(self, request: Mapping[str, Any]) -> ChatResponse:
        # A request keeps its slot between tries, so a server in trouble gets less work, not more.
        async with self._slots:
            tries, failures, answers = 0, 0, self.answers
            while True:
                try:
                    return await self._try_in_turn(request)
                except _Transient as failure:
                    # While others get through, a 429 is a queue and no fault.
                    is_queued = failure.status == 429 and self.answers > answers
                    tries, failures, answers = tries + 1, failures + (not is_queued), self.answers
                    pause = self._pause_after(failure, tries, failures)
                await asyncio.sleep(pause)

    async def _try_in_turn(self, request: Mapping[str, Any]) -> ChatResponse:
        expected, used = estimate_tokens(request) if self._config.tokens_per_minute else 0, 0
        await self._pace.wait(expected)
        try:
            response = await self._try(request)
            used = response.prompt_tokens + response.completion_tokens or expected
            return response
        finally:
            self._pace.charge(used - expected)

    def _pause_after(self, failure: _Transient, tries: int, failures: int) -> float:
        """Raises if the request is given up. A `Retry-After` holds all other requests back too."""
        wait = failure.wait or 0.0
        if wait > MAX_WAIT_SECONDS:
            raise ModelError(
                f"{failure}; it asks for a wait of over {MAX_WAIT_SECONDS} s"
            ) from None
        self._pace.hold(wait)
        if failures > self._config.retries:
            message = f"{failure}{f' (tried {tries} times)' * (tries > 1)}"
            raise GaveUp(message, failure.status) from None
        return max(wait, backoff(tries))

    async def _try(self, request: Mapping[str, Any]) -> ChatResponse:
        try:
            async with asyncio.timeout(self._config.timeout):
                status, headers, body = await self._exchange(request)
        except TimeoutError:
            raise _Transient(
                self._say(f"gave no reply within {self._config.timeout:g} s")
            ) from None
        except aiohttp.ClientError as error:
            raise _Transient(self._say(f"failed: {_cause(error)}")) from None
        if status == 200 and not self.answers and "text/html" in headers.get("Content-Type", ""):
            # A gateway's front page, as it is served for any path that it does not know.
            raise Rejected(self._say("answered with a web page"), Complaint(404, "", ""))
        if status != 200 or (response := read_response(body)) is None:
            complaint = read_complaint(status, body, had_tools="tools" in request)
            raise self._failure(complaint, retry_after(headers))
        self.answers += 1
        self.usage.prompt_tokens += response.prompt_tokens
        self.usage.completion_tokens += response.completion_tokens
        return response

    async def _exchange(self, request: Mapping[str, Any]) -> tuple[int, Mapping[str, str], bytes]:
        if self._session is None:
            raise ModelError("it is not open")
        self.usage.requests += 1
        async with self._session.post(
            self.address.url,
            data=aiohttp.BytesPayload(
                json.dumps(request).encode(), content_type="application/json"
            ),
            proxy=self.address.proxy,
            allow_redirects=False,
        ) as response:
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise ModelError(self._say(f"sent more than {MAX_REPLY_BYTES >> 20} MiB"))
            return response.status, response.headers, bytes(body)

    def _failure(self, complaint: Complaint, wait: float | None) -> Exception:
        status = "with no chat completion" if complaint.status == 200 else complaint.status
        # A server that turns a key down often quotes a part of it, which no redaction would find.
        cause = self.address.key_advice if complaint.status == 401 else complaint.message
        message = self._say(f"answered {status}: {cause or 'no reason given'}")
        if complaint.may_pass:
            return _Transient(message, wait, complaint.status)
        return Rejected(message, complaint)

    def _say(self, what: str) -> str:
        line = " ".join(self.address.redact(what)[:_SHOWN_CHARS].split())
        return f"{self.address} {''.join(filter(str.isprintable, line))}"


def _cause(error: aiohttp.ClientError) -> str:
    # The text of the others can hold the URL, the proxy's login or a piece of the reply.
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else None
    return str(cause or type(error).__name__)
