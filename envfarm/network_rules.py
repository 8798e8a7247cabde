"""The rules under `[network]` in a task. A task keeps them as text, in one spelling each."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field

EVERYWHERE = "*"
HOST_LOOPBACK = "host.internal"
MAX_NAME_CHARS = 253

Range: TypeAlias = ipaddress.IPv4Network | ipaddress.IPv6Network

_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
# Resolvers read a name that ends like this as an address: 127.1, 0x7f000001, 0177.0.0.1.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_WITH_PORT = re.compile(r"\[(?P<bracketed>.*)\](?::(?P<port>.*))?|(?P<plain>[^:]*):(?P<end>[^:]*)")
_FORMS = 'write "example.com", "*.example.com", "10.0.0.5" or "10.0.0.0/8", with :PORT or not'
_CHOICES = '"*" is open egress, and [] is no network'


@dataclass(frozen=True)
class Rule:
    target: str | Range
    """A name, `*.suffix` or `*`, or else addresses."""
    port: int | None

    def __str__(self) -> str:
        text = str(self.target)
        if not isinstance(self.target, str) and self.target.num_addresses == 1:
            text = str(self.target.network_address)
        if self.port is None:
            return text
        return f"[{text}]:{self.port}" if ":" in text else f"{text}:{self.port}"


def host_name(text: str) -> str | None:
    """In lower case and with no final dot, or None if it is not a name."""
    name = text.lower().removesuffix(".")
    labels = name.split(".")
    is_name = text.isascii() and len(name) <= MAX_NAME_CHARS and all(map(_LABEL.fullmatch, labels))
    return name if is_name and not _NUMBER.fullmatch(labels[-1]) else None


def parse_rule(text: str) -> Rule:
    if url := re.match(r"\w+://(?:[^/@]*@)?([^/?#]*)", text):
        raise ValueError(f"should be a host and not a URL; write {url[1]!r}")
    if not (parts := _WITH_PORT.fullmatch(text)):
        return Rule(_target(text), None)
    port = parts["port"] if parts["plain"] is None else parts["end"]
    number = None if port is None else _port(port)
    if parts["plain"] == "":
        # A template that lost its host must not open a port to everywhere.
        raise ValueError(f"{text!r} has no host; for that port on any host, write '*{text}'")
    return Rule(_target(parts["plain"] or parts["bracketed"]), number)


def _port(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 65536):
        raise ValueError(f"the port should be a number from 1 to 65535 (got {text!r})")
    return int(text)


def _target(text: str) -> str | Range:
    if text == EVERYWHERE:
        return text
    if text.startswith("*.") and (suffix := host_name(text[2:])):
        return f"*.{suffix}"
    target = host_name(text) or _range(text)
    if target == "localhost" or (not isinstance(target, str) and target.is_loopback):
        raise ValueError(f"{text!r} is the VM itself; for the host, write '{HOST_LOOPBACK}:PORT'")
    return target


def _range(text: str) -> Range:
    try:
        addresses = ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise ValueError(f'{text!r} is not a host; {_FORMS}, or "*" for open egress') from None
    first = addresses.network_address
    if first.is_unspecified:
        raise ValueError(f'{text!r} is not a host; for open egress, write "*"')
    if "%" in text or getattr(first, "ipv4_mapped", None):
        raise ValueError(f"{text!r} should be a plain IPv4 or IPv6 address")
    if first != ipaddress.ip_address(text.partition("/")[0]):
        raise ValueError(f"{text!r} is not the start of a range; write '{addresses}'")
    return addresses


def _as_list(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a list of hosts: {_CHOICES}")
    if isinstance(value, str) and value.isalpha():
        # Such as "open" or "none", which would pass for a rule and mean something else.
        raise ValueError(f"{value!r} would be the name of a host; {_CHOICES}")
    return [value] if isinstance(value, str) else value


_RuleText = Annotated[str, Field(max_length=300), AfterValidator(lambda t: str(parse_rule(t)))]
AllowList: TypeAlias = Annotated[
    list[_RuleText], Field(max_length=1024), BeforeValidator(_as_list, str | list[str])
]
