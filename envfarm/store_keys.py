"""Keeps the keys of an fsspec store out of messages."""

import os
import sys
from collections.abc import Iterable, Mapping

_PREFIXES = ("AWS_", "AZURE_STORAGE_")
_SECRET_WORDS = ("key", "secret", "token", "pass", "connection_string")
_SHORTEST_SECRET = 4


def hide_keys(text: str) -> str:
    """A server's refusal may quote the key that it was sent."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(_PREFIXES)}
    # fsspec is optional, and a process that has not imported it has sent none of its settings.
    if config := sys.modules.get("fsspec.config"):
        settings |= config.conf
    for secret in sorted(_secrets(settings), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def _secrets(settings: Mapping[str, object]) -> Iterable[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and any(word in name.lower() for word in _SECRET_WORDS):
            yield value
