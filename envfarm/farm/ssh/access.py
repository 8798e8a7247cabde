"""What a client needs to reach a gateway, as files that OpenSSH reads."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

_ALIAS = "vm"


@dataclass(frozen=True)
class Access:
    """The files last as long as the gateway."""

    host: str
    port: int
    config: Path
    """An OpenSSH config in which the VM is the host `vm`."""
    known_hosts: Path
    key: Path | None
    """The throwaway private key, unless the keys were named."""

    @property
    def command(self) -> str:
        """A shell command that logs in. Options or a command may follow it."""
        return shlex.join(["ssh", "-F", str(self.config), _ALIAS])


def write_access(folder: Path, host: str, port: int, host_key: bytes, key: bytes | None) -> Access:
    """`host_key` is public, and `key` is private."""
    key_file = folder / "key" if key else None
    access = Access(host, port, folder / "config", folder / "known_hosts", key_file)
    name = host if port == 22 else f"[{host}]:{port}"
    _write_private(access.known_hosts, f"{name} ".encode() + host_key)
    _write_private(access.config, os.fsencode(_config(access)))
    if key and key_file:
        _write_private(key_file, key)
    return access


def _config(access: Access) -> str:
    options = {
        "HostName": access.host.replace("%", "%%"),
        "Port": access.port,
        "User": "root",
        "UserKnownHostsFile": _quoted(access.known_hosts),
        "GlobalKnownHostsFile": os.devnull,
        "StrictHostKeyChecking": "yes",
    }
    if access.key:
        options |= {"IdentityFile": _quoted(access.key), "IdentitiesOnly": "yes"}
    return f"Host {_ALIAS}\n" + "".join(f"  {name} {value}\n" for name, value in options.items())


def _quoted(path: Path) -> str:
    escaped = str(path.absolute()).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'


def _write_private(path: Path, data: bytes) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
