"""Posts requests to one server, within its limits, and tries again when that may help."""

import asyncio
import json
import time
from collections.abc import Mapping
from typing import Any

import aiohttp

from envfarm.config import ModelConfig
from envfarm.errors import ModelError
from envfarm.policy.chat import Usage
from envfarm.policy.openai.address import find_address
from envfarm.policy.openai.waiting import backoff, retry_after
from envfarm.policy.openai.wire import ChatResponse, Complaint, read_complaint, read_response

MAX_REPLY_BYTES = 16 << 20
MAX_WAIT_SECONDS = 600

_SHOWN_CHARS = 300


class Rejected(ModelError):
    """The server will not take this request, however often it is sent."""

    def __init__(self, message: str, complaint: Complaint) -> None:
        super().__init__(message)
        self.complaint = complaint


class _Transient(Exception):
    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


class Endpoint:
    def __init__(self, config: ModelConfig) -> None:
        self.address = find_address(config)
        self.usage = Usage()
        self._config = config
        self._slots = asyncio.Semaphore(config.concurrency)
        self._quiet_until = 0.0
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

    async def post(self, request: Mapping[str, Any]) -> ChatResponse:
        # A request keeps its slot between tries, so a server in trouble gets less work, not more.
        async with self._slots:
            failures = 0
            while True:
                await self._keep_quiet()
                try:
                    return await self._try(request)
                except _Transient as failure:
                    failures += 1
                    pause = self._pause_after(failure, failures)
                await asyncio.sleep(pause)

    async def _keep_quiet(self) -> None:
        while (seconds := self._quiet_until - time.monotonic()) > 0:
            await asyncio.sleep(seconds)

    def _pause_after(self, failure: _Transient, failures: int) -> float:
        """Raises if the request is given up. A `Retry-After` holds all other requests back too."""
        wait = failure.wait or 0.0
        if wait > MAX_WAIT_SECONDS:
            raise ModelError(
                f"{failure}; it asks for a wait of over {MAX_WAIT_SECONDS} s"
            ) from None
        self._quiet_until = max(self._quiet_until, time.monotonic() + wait)
        if failures > self._config.retries:
            tries = f" (tried {failures} times)" if failures > 1 else ""
            raise ModelError(f"{failure}{tries}") from None
        return max(wait, backoff(failures))

    async def _try(self, request: Mapping[str, Any]) -> ChatResponse:
        try:
            async with asyncio.timeout(self._config.timeout):
                status, headers, body = await self._exchange(request)
        except TimeoutError:
            raise _Transient(
                self._say(f"gave no reply within {self._config.timeout:g} s")
            ) from None
        except aiohttp.ClientError as error:
            # The text of the others can hold the URL, the proxy's login or a piece of the reply.
            cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else None
            raise _Transient(self._say(f"failed: {cause or type(error).__name__}")) from None
        if status != 200 or (response := read_response(body)) is None:
            raise self._failure(read_complaint(status, body), retry_after(headers))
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
        return _Transient(message, wait) if complaint.may_pass else Rejected(message, complaint)

    def _say(self, what: str) -> str:
        line = " ".join(self.address.redact(what)[:_SHOWN_CHARS].split())
        return f"{self.address} {''.join(filter(str.isprintable, line))}"
