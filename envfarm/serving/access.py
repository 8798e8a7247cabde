"""Where a server listens, and who may ask it. The viewer and the metrics share this."""

import ipaddress
import os
import secrets
import socket

from aiohttp import web

from envfarm.errors import InputError
from envfarm.policy.responder import Refusal

API_KEY = "ENVFARM_API_KEY"

_LEAST_SECRET_CHARS = 12


def listen(host: str, port: int, setting: str = "--host, --port") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0].lower()
        raise InputError(f"{setting}: cannot listen on {host} port {port}: {cause}") from None


def secret_for(host: str, variable: str, noun: str, setting: str = "--host") -> bytes | None:
    secret = os.environb.get(variable.encode()) or None
    if secret is None and not _is_loopback(host):
        raise InputError(f"{setting}: {host!r} is not loopback, so set {noun} in {variable}")
    if secret and len(secret) < _LEAST_SECRET_CHARS:
        raise InputError(f"{variable}: should have at least {_LEAST_SECRET_CHARS} characters")
    return secret


def names_loopback(request: web.BaseRequest) -> bool:
    """Another site can point its own name at this machine. A tunnel changes only the port."""
    header = request.headers.get("Host", "")
    name, colon, port = header.rpartition(":")
    return _is_loopback((name if colon and port.isdecimal() else header).strip("[]"))


def key_for(host: str, variable: str = API_KEY, setting: str = "--host") -> bytes | None:
    key = secret_for(host, variable, "an API key", setting)
    if key and not all(0x21 <= byte <= 0x7E for byte in key):
        raise InputError(f"{variable}: should be printable ASCII with no space, to fit in a header")
    return key


def check(key: bytes | None, request: web.BaseRequest, variable: str = API_KEY) -> None:
    if key:
        scheme, _, offered = request.headers.get("Authorization", "").partition(" ")
        is_right = secrets.compare_digest(offered.strip().encode(errors="replace"), key)
        if not (is_right and scheme.lower() == "bearer"):
            raise Refusal("the API key is missing or wrong", "invalid_api_key", status=401)
    elif not names_loopback(request) or "Origin" in request.headers:
        # A browser adds Origin to every POST, and any page can make it post here.
        rule = f"without {variable}, only requests to localhost are taken, and none from web pages"
        raise Refusal(rule, "forbidden", status=403)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
