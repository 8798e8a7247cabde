"""Where a gateway listens, and whom it lets in."""

from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address
from os import PathLike
from pathlib import Path

import asyncssh

from envfarm.errors import InputError
from envfarm.inputs import read_text

_MOST_KEYS = 1000


@dataclass(frozen=True)
class Settings:
    address: IPv4Address | IPv6Address
    port: int
    keys: asyncssh.SSHAuthorizedKeys | None = field(repr=False)
    """None asks for a throwaway key."""


def read_settings(authorized_keys: str | PathLike[str] | None, host: str, port: int) -> Settings:
    try:
        address = ip_address("127.0.0.1" if host == "localhost" else str(host))
    except ValueError:
        raise InputError(f"host: should be an IP address or localhost (got {host!r:.80})") from None
    if type(port) is not int or not 0 <= port <= 0xFFFF:
        raise InputError(f"port: should be from 0 to 65535 (got {port!r:.80})")
    if authorized_keys is not None:
        return Settings(address, port, _read_keys(Path(authorized_keys)))
    if not address.is_loopback:
        raise InputError(
            f"host: {host} is not a loopback address, so name a file of authorized keys"
        )
    return Settings(address, port, None)


def _read_keys(path: Path) -> asyncssh.SSHAuthorizedKeys:
    """No message quotes the file, which may hold a secret by mistake."""
    if "\0" in str(path) or "PRIVATE KEY-" in str(path) or str(path).count(" AAAA"):
        raise InputError("authorized keys: should be the path of a file, not a key")
    if "PRIVATE KEY-----" in (text := read_text(path)):
        raise InputError(f"{path}: holds a private key; name its public half, the .pub file")
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    entries = {number: line for number, line in lines if line and not line.startswith("#")}
    if not 0 < len(entries) <= _MOST_KEYS:
        raise InputError(f"{path}: should hold from 1 to {_MOST_KEYS} keys, not {len(entries)}")
    # Given the whole file, asyncssh would pass over a bad line in silence.
    for number, line in entries.items():
        try:
            asyncssh.import_authorized_keys(line)
        except ValueError:
            message = "not a public key in OpenSSH's format, or has a bad option"
            raise InputError(f"{path}:{number}: {message}") from None
    return asyncssh.import_authorized_keys("\n".join(entries.values()))
