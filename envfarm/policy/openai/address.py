"""Where requests go and what signs them. No other module reads a secret."""

import base64
import os
import re
from dataclasses import dataclass, field
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from envfarm.config.api import ServerConfig
from envfarm.errors import InputError

_DEFAULT_URL = "https://api.openai.com/v1"
# Local servers get keys such as "x" or "none". Removing those would only garble the text.
_SHORTEST_SECRET = 6


@dataclass(frozen=True)
class Address:
    url: URL = field(repr=False)
    proxy: str | None = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    secrets: list[str] = field(repr=False)
    key_advice: str
    """What to do if the server turns the credentials down."""

    def __str__(self) -> str:
        return str(self.url.origin())

    def redact(self, text: str, shortest: int = _SHORTEST_SECRET) -> str:
        """Servers and proxies quote requests back, so all that they say goes through this."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            if len(secret) >= shortest:
                text = text.replace(secret, "[hidden]")
        return text


def find_address(config: ServerConfig) -> Address:
    given = config.base_url or os.environ.get("OPENAI_BASE_URL", "").strip()
    base = _parse(given or _DEFAULT_URL, "base_url" if config.base_url else "OPENAI_BASE_URL")
    # OpenAI's key must not follow a config to some other host unasked.
    variable = config.api_key_env or (None if config.base_url else "OPENAI_API_KEY")
    key = _read_key(variable) if variable else ""
    if config.api_key_env and not key:
        raise InputError(f"api_key_env: {variable} is not set")
    if not given and not key:
        raise InputError("set OPENAI_API_KEY, or OPENAI_BASE_URL for a server of your own")
    login = _basic_login(base)
    authorization = f"Basic {login}" if login else key and f"Bearer {key}"
    path = f"{base.path.rstrip('/')}/chat/completions"
    return Address(
        url=base.with_user(None).with_path(path).with_query(base.query),
        proxy=None if proxy_bypass(base.host or "") else getproxies().get(base.scheme),
        headers={"Authorization": authorization} if authorization else {},
        secrets=[key, login, base.password or base.user or "", *base.query.values()],
        key_advice=f"check {variable}" if variable else "name the key's variable in api_key_env",
    )


def _parse(text: str, source: str) -> URL:
    try:
        url = URL(text)
        if url.scheme in ("http", "https") and url.host and url.port:
            return url
    except ValueError:
        pass  # Its message may quote a password.
    raise InputError(f"{source}: should be a URL such as http://localhost:8000/v1")


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch("[ -~]*", key):
        raise InputError(f"{variable}: has a line break, or a character that is not ASCII")
    return key


def _basic_login(url: URL) -> str:
    if not (url.user or url.password):
        return ""
    return base64.b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
