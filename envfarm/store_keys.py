"""Words the faults of an fsspec store, and keeps its keys out of messages."""

import os
import sys
from collections.abc import Iterable, Mapping

_PREFIXES = ("AWS_", "AZURE_STORAGE_")
_SECRET_WORDS = ("key", "secret", "token", "pass", "connection_string")
_SHORTEST_SECRET = 4
_CAUSE_CHARS = 300


def cause_of(error: Exception) -> str:
    """One line. A refusal is told in words, and only an unforeseen error by its class."""
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    line = hide_keys(str(error)).strip().partition("\n")[0][:_CAUSE_CHARS]
    if isinstance(error, FileNotFoundError) and not error.strerror:
        # Many backends give only the path.
        return f"not found: {line}".removesuffix(": ")
    if isinstance(error, OSError) and line:
        return line.removeprefix(f"[Errno {error.errno}] ")
    return f"{type(error).__name__}: {line}".removesuffix(": ")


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
