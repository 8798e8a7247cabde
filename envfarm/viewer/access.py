"""Who may read the served run."""

import base64
import ipaddress
import os
import secrets

from aiohttp import web

from envfarm.errors import InputError

PASSWORD = "ENVFARM_VIEW_PASSWORD"

_LEAST_PASSWORD_CHARS = 12


def password_for(host: str) -> bytes | None:
    password = os.environb.get(PASSWORD.encode()) or None
    if password is None and not _is_loopback(host):
        raise InputError(f"--host: {host!r} is not loopback, so set a password in {PASSWORD}")
    if password and len(password) < _LEAST_PASSWORD_CHARS:
        raise InputError(f"{PASSWORD}: should have at least {_LEAST_PASSWORD_CHARS} characters")
    return password


def check(request: web.Request, password: bytes | None) -> None:
    if password:
        if not secrets.compare_digest(_offered(request), password):
            asking = {"WWW-Authenticate": 'Basic realm="envfarm", charset="UTF-8"'}
            raise web.HTTPUnauthorized(headers=asking, text=f"Any user name, and {PASSWORD}.")
    elif not _is_loopback(_host_name(request.headers.get("Host", ""))):
        # Another site can point its own name at this machine. A tunnel changes only the port.
        raise web.HTTPForbidden(text=f"Open this page as localhost, or set {PASSWORD}.")


def _offered(request: web.Request) -> bytes:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    try:
        return base64.b64decode(credentials).partition(b":")[2] if scheme == "Basic" else b""
    except ValueError:
        return b""


def _host_name(header: str) -> str:
    name, colon, port = header.rpartition(":")
    return (name if colon and port.isdecimal() else header).strip("[]")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
