"""HTTP to one engine. No other module reads the key."""

import asyncio
import json
import os
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import aiohttp
from pydantic import BaseModel, ValidationError
from yarl import URL

from envfarm.config.engine import EngineConfig
from envfarm.errors import InputError
from envfarm.policy.openai.waiting import retry_after
from envfarm_trainer.remote.faults import Busy, Cut, Fault, Garbled, Lost, Unfit

ReplyT = TypeVar("ReplyT", bound=BaseModel)

MAX_ENGINES = 1024
SMALL_REPLY_BYTES = 4 << 20

_SHOWN_CHARS = 300
# Both engines close an idle connection after 5 s, which would cut a request sent just then.
_KEEP_ALIVE_SECONDS = 3


def parse_urls(argument: str) -> list[str]:
    """Its errors quote nothing, as what is wrong may be a password."""
    if re.search("[@?#]", argument):
        raise InputError(
            "a URL is stored with the run, so it cannot have credentials or a query;"
            " name the key's variable in sampling.engine.api_key_env"
        )
    texts = [text.strip() for text in argument.split(",") if text.strip()]
    if not 0 < len(texts) <= MAX_ENGINES:
        raise InputError(
            f"give 1 to {MAX_ENGINES} URLs, such as http://localhost:8000, with commas between"
        )
    urls = [_parse_url(text, number) for number, text in enumerate(texts, 1)]
    if len(set(urls)) < len(urls):
        raise InputError("the same URL is given twice")
    return urls


def _parse_url(text: str, number: int) -> str:
    try:
        url = URL(text)
        is_plain = text.isprintable() and " " not in text
        if is_plain and url.scheme in ("http", "https") and url.raw_host and url.port:
            url.raw_host.encode("idna")  # As the resolver will, which raises on an empty label.
            return str(url.with_path(re.sub(r"(/v1)?/?$", "", url.path.rstrip("/"), count=1)))
    except ValueError:
        pass
    raise InputError(f"URL {number} should be like http://localhost:8000")


def _read_key(variable: str | None) -> str:
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not re.fullmatch("[ -~]+", key):
        raise InputError(f"sampling.engine.api_key_env: {variable} is not set to a line of ASCII")
    return key


class Link:
    def __init__(self, url: str, config: EngineConfig) -> None:
        self.url = url.rstrip("/")
        self.config = config
        self._key = _read_key(config.api_key_env)
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        """A later call connects afresh."""
        session, self._session = self._session, None
        if session:
            await session.close()

    async def get(self, path: str, reply: type[ReplyT], advice: str = "") -> ReplyT:
        """For a question that a busy engine answers at once."""
        seconds = self.config.health_timeout
        return await self._call(path, None, reply, advice, seconds, SMALL_REPLY_BYTES)

    async def post(
        self,
        path: str,
        body: Mapping[str, Any],
        reply: type[ReplyT],
        advice: str = "",
        max_bytes: int = SMALL_REPLY_BYTES,
    ) -> ReplyT:
        """`advice` is what to do if the engine has no such path."""
        return await self._call(path, body, reply, advice, self.config.timeout, max_bytes)

    def say(self, what: str) -> str:
        """Servers quote requests back, so all that they say goes through this."""
        if self._key:
            for spelling in (self._key, json.dumps(self._key)[1:-1]):
                what = what.replace(spelling, "[hidden]")
        line = " ".join(what[: 2 * _SHOWN_CHARS].split())
        return f"{self.url} {''.join(filter(str.isprintable, line))}"

    async def _call(
        self,
        path: str,
        body: Mapping[str, Any] | None,
        reply: type[ReplyT],
        advice: str,
        seconds: float,
        max_bytes: int,
    ) -> ReplyT:
        name = path.partition("?")[0]
        try:
            async with asyncio.timeout(seconds), self._request(path, body) as response:
                data = bytearray()
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > max_bytes:
                        raise Garbled(self.say(f"sent over {max_bytes >> 20} MiB for {name}"))
        except TimeoutError:
            kind = Lost if body is None else Fault
            raise kind(self.say(f"did not answer {name} within {seconds:g} s")) from None
        except aiohttp.ClientConnectorError as error:
            raise Lost(self.say(f"cannot be reached: {error.os_error}")) from None
        except aiohttp.ClientError as error:
            # Its text can hold a piece of the reply.
            raise Cut(self.say(f"broke off {name}: {type(error).__name__}")) from None
        if response.status != 200:
            raise self._refusal(name, response, data, advice)
        try:
            return reply.model_validate_json(data or "{}")
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            place = ".".join(map(str, fault["loc"])) or "the body"
            raise Garbled(self.say(f"answered {name} wrongly: {place}: {fault['msg']}")) from None

    def _request(self, path: str, body: Mapping[str, Any] | None) -> Any:
        if self._session is None:
            login = {"Authorization": f"Bearer {self._key}"} if self._key else {}
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
                timeout=aiohttp.ClientTimeout(),
                # A compressed reply could outgrow its limit before it was counted.
                headers=login | {"Accept-Encoding": "identity"},
                auto_decompress=False,
            )
        method = "GET" if body is None else "POST"
        return self._session.request(method, self.url + path, json=body, allow_redirects=False)

    def _refusal(
        self, name: str, response: aiohttp.ClientResponse, data: bytearray, advice: str
    ) -> Fault:
        status = response.status
        answered = f"answered {name} with {status}"
        # A server that turns a key down may quote a part of it, which no redaction would find.
        if status == 401 or (status == 403 and not advice):
            return Unfit(self.say(f"{answered}; check sampling.engine.api_key_env"))
        if status in (403, 404, 405) and advice:
            return Unfit(self.say(f"{answered}; {advice}"))
        message = self.say(f"{answered}: {data.decode(errors='replace') or 'no reason given'}")
        if status in (429, 503):
            return Busy(message, retry_after(response.headers))
        return Cut(message) if status in (502, 504) else Fault(message)
