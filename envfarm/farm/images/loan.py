"""What a build borrows from the host to reach the network: proxies, mirrors and CA certificates.

It arrives as build arguments and as files under /dev, so none of it is part of the image.
"""

import configparser
import os
import re
import shutil
import ssl
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from envfarm.farm import host

LENT = "/dev/envfarm"

_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
_AS_THEY_ARE = (
    *_PROXIES,
    *map(str.upper, _PROXIES),
    *("UV_DEFAULT_INDEX", "UV_INDEX_URL", "GOPROXY"),
)
_CA_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "NPM_CONFIG_CAFILE", "CARGO_HTTP_CAINFO", "CONDA_SSL_VERIFY"),
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_PIP_KEYS = ("index-url", "extra-index-url", "trusted-host", "proxy", "timeout", "retries")
_NPM_KEYS = ("registry", "proxy", "https-proxy")
_APT_LINE = re.compile(r"Acquire::(https?::Proxy(::\S+)?|Check-Valid-Until|Check-Date|Retries) ")


async def lend(folder: Path) -> dict[str, str]:
    """Fills the folder that the build sees at `LENT`, and returns its variables."""
    pip, npm = _pip_settings(), _npm_settings()
    variables = {name: os.environ[name] for name in _AS_THEY_ARE if os.environ.get(name)}
    variables |= {_variable("PIP", key): pip[key] for key in _PIP_KEYS if pip.get(key)}
    variables |= {_variable("NPM_CONFIG", key): npm[key] for key in _NPM_KEYS if npm.get(key)}
    apt = await _apt_settings()
    if bundle := _certificates(pip.get("cert"), npm.get("cafile")):
        (folder / "ca.pem").write_bytes(bundle)
        (folder / "wgetrc").write_text(f"ca_certificate = {LENT}/ca.pem\n")
        apt.append(f'Acquire::https::CaInfo "{LENT}/ca.pem";')
        variables |= dict.fromkeys(_CA_VARIABLES, f"{LENT}/ca.pem") | {"WGETRC": f"{LENT}/wgetrc"}
    (folder / "apt.conf").write_text("".join(f"{line}\n" for line in apt))
    return variables | {"APT_CONFIG": f"{LENT}/apt.conf"}


def is_borrowed(assignment: str, lent: dict[str, str]) -> bool:
    """Whether an ENV passes on what was lent, as `ENV https_proxy=$http_proxy` does."""
    name, _, value = assignment.partition("=")
    if name.lower() in _PROXIES and value in lent.values():
        return True
    return any(address in value for address in lent.values() if "/" in address)


def _variable(prefix: str, key: str) -> str:
    return f"{prefix}_{key.upper().replace('-', '_')}"


def _certificates(*configured: str | None) -> bytes:
    """Only the certificates, since such a file may hold a private key too."""
    system = (ssl.get_default_verify_paths().openssl_cafile, "/etc/ssl/certs/ca-certificates.crt")
    found: dict[bytes, None] = {}
    for path in dict.fromkeys([*system, *map(os.environ.get, _CA_VARIABLES), *configured]):
        if path and os.path.isfile(path):
            with suppress(OSError):
                found |= dict.fromkeys(_CERTIFICATE.findall(Path(path).read_bytes()))
    return b"".join(certificate + b"\n" for certificate in found)


def _pip_settings() -> dict[str, str]:
    user = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    paths = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", f"{user}/pip/pip.conf"]
    parser = configparser.RawConfigParser(strict=False)
    for path in filter(None, (*paths, os.environ.get("PIP_CONFIG_FILE"))):
        with suppress(configparser.Error, UnicodeDecodeError):
            parser.read(os.path.expanduser(path))
    sections = filter(parser.has_section, ("global", "install"))
    settings = {key: value for section in sections for key, value in parser.items(section)}
    settings = _overridden(settings, "PIP_")
    # The host's folders are not there in a build.
    for key in ("index-url", "extra-index-url"):
        urls = settings.get(key, "").split()
        settings[key] = " ".join(url for url in urls if url.startswith(("http://", "https://")))
    return settings


def _npm_settings() -> dict[str, str]:
    user = os.environ.get("NPM_CONFIG_USERCONFIG") or "~/.npmrc"
    pairs = (line.partition("=") for path in ("/etc/npmrc", user) for line in _lines(path))
    return _overridden({key.strip(): value.strip(' "') for key, _, value in pairs}, "NPM_CONFIG_")


def _lines(path: str) -> Iterator[str]:
    with suppress(OSError):
        yield from Path(path).expanduser().read_text(errors="replace").splitlines()


def _overridden(settings: dict[str, str], prefix: str) -> dict[str, str]:
    for name, value in os.environ.items():
        if name.upper().startswith(prefix):
            settings[name[len(prefix) :]] = value
    return {key.lower().replace("_", "-"): value for key, value in settings.items()}


async def _apt_settings() -> list[str]:
    dump = await host.run(["apt-config", "dump"]) if shutil.which("apt-config") else ""
    return [line for line in dump.splitlines() if _APT_LINE.match(line)]
