"""Who may read the served run."""

import base64
import secrets

from aiohttp import web

from envfarm.serving.access import names_loopback, secret_for

PASSWORD = "ENVFARM_VIEW_PASSWORD"


def password_for(host: str) -> bytes | None:
    return secret_for(host, PASSWORD, "a password")


def check(request: web.Request, password: bytes | None) -> None:
    if password:
        if not secrets.compare_digest(_offered(request), password):
            asking = {"WWW-Authenticate": 'Basic realm="envfarm", charset="UTF-8"'}
            raise web.HTTPUnauthorized(headers=asking, text=f"Any user name, and {PASSWORD}.")
    elif not names_loopback(request):
        raise web.HTTPForbidden(text=f"Open this page as localhost, or set {PASSWORD}.")


def _offered(request: web.Request) -> bytes:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    try:
        return base64.b64decode(credentials).partition(b":")[2] if scheme == "Basic" else b""
    except ValueError:
        return b""
