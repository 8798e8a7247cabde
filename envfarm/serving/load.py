"""The listening end of `GET /v1/load`, on which a server says when it has live traffic."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

import aiohttp
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel

from envfarm.errors import InputError
from envfarm.serving import access
from envfarm.serving.queueing import BEAT_SECONDS
from envfarm.yielding import Hold

_log = logging.getLogger("envfarm.scavenging")

_SILENCE_SECONDS = 10 * BEAT_SECONDS
_RETRY_SECONDS = 0.25
_NOT_OURS = "does not answer as `envfarm serve` does; give the URL that it printed"


class Load(BaseModel, strict=True):
    busy: bool
    engine_ports: list[int]


class _NoNews(Exception):
    """The server may have traffic."""


class _Down(_NoNews):
    """Nothing listens there, so there is no traffic."""


class LoadWatch:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        key = access.key_for("localhost")
        self._login = {"Authorization": f"Bearer {key.decode()}"} if key else {}

    async def first(self) -> Load:
        """A wrong URL must not pass for a server that is down, so this raises `InputError`."""
        try:
            async with aclosing(self._news()) as news:
                return await anext(news)
        except (_NoNews, StopAsyncIteration) as fault:
            raise InputError(f"{self._url} {str(fault) or _NOT_OURS}") from None

    async def follow(self, hold: Hold) -> None:
        """Until it is cancelled. In doubt, the hold is on."""
        trouble = ""
        while True:
            try:
                async with aclosing(self._news()) as news:
                    async for load in news:
                        hold.set(load.busy)
                        if trouble:
                            trouble = ""
                            _log.info("%s answers again", self._url)
            except _NoNews as fault:
                hold.set(not isinstance(fault, _Down))
                if trouble != str(fault):
                    trouble, outcome = str(fault), "waits for it" if hold.is_on else "goes on"
                    _log.warning("%s %s; the run %s", self._url, trouble, outcome)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _news(self) -> AsyncGenerator[Load, None]:
        patience = aiohttp.ClientTimeout(connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        try:
            async with (
                aiohttp.ClientSession(timeout=patience, headers=self._login) as session,
                session.get(f"{self._url}/load", allow_redirects=False) as response,
            ):
                if response.status in (401, 403):
                    raise _NoNews(f"refuses this run; set {access.API_KEY} to the server's key")
                if response.status >= 500:
                    raise _NoNews(f"answers with status {response.status}")
                if response.content_type != "text/event-stream":
                    raise _NoNews(_NOT_OURS)
                async for line in response.content:
                    if line.strip():
                        yield Load.model_validate_json(line.removeprefix(b"data:"))
        except TimeoutError:
            raise _NoNews(f"has been silent for {_SILENCE_SECONDS:g} s") from None
        except aiohttp.ClientConnectorError as error:
            if isinstance(error.os_error, ConnectionRefusedError):
                raise _Down("is not running") from None
            raise _NoNews(f"cannot be reached: {error.os_error}") from None
        except (aiohttp.ClientPayloadError, aiohttp.ClientConnectionError):
            raise _NoNews("broke the connection off") from None
        except (aiohttp.ClientError, HttpProcessingError, ValueError):
            raise _NoNews(_NOT_OURS) from None
