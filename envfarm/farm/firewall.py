"""Decides what a guest may reach. It does no I/O."""

from collections.abc import Iterator, Sequence
from enum import Enum
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import TypeAlias

from envfarm.network_rules import EVERYWHERE, HOST_LOOPBACK, Range, parse_rule

Address: TypeAlias = IPv4Address | IPv6Address

# The last three are clouds' metadata services that lie outside the link-local ranges.
_LINK_LOCAL = tuple(
    map(
        ip_network,
        ("169.254.0.0/16", "fe80::/10", "168.63.129.16", "100.100.100.200", "fd00:ec2::/32"),
    )
)
_NOT_HOSTS = tuple(map(ip_network, ("0.0.0.0/8", "224.0.0.0/4", "255.255.255.255", "ff00::/8")))
# Some versions of Python count these as global. The last is 6to4, which leads to any IPv4 address.
_NOT_GLOBAL = tuple(map(ip_network, ("192.0.0.0/24", "2002::/16")))
_GLOBAL_IPV6 = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")


class Zone(Enum):
    GLOBAL = "a global address"
    PRIVATE = "a private address"
    LINK_LOCAL = "a link-local address"
    HOST = "an address of the host"
    NOWHERE = "not the address of a machine"


def plain(address: Address) -> Address:
    """The IPv4 address, if this is another way to write one."""
    return getattr(address, "ipv4_mapped", None) or address


def zone_of(address: Address) -> Zone:
    """By its number alone, so the host's own addresses count only if they are loopback."""
    address = plain(address)
    if address in _NAT64:
        return zone_of(IPv4Address(address.packed[-4:]))
    if address.is_unspecified or any(address in block for block in _NOT_HOSTS):
        return Zone.NOWHERE
    if address.is_loopback:
        return Zone.HOST
    if any(address in block for block in _LINK_LOCAL):
        return Zone.LINK_LOCAL
    is_routed = address.version == 4 or address in _GLOBAL_IPV6
    is_global = is_routed and address.is_global and not any(address in b for b in _NOT_GLOBAL)
    return Zone.GLOBAL if is_global else Zone.PRIVATE


def parse_address(text: str) -> Address | None:
    try:
        return plain(ip_address(text))
    except ValueError:
        return None


class Firewall:
    """Names are as `host_name` gives them. A port of None asks whether any port would do."""

    def __init__(self, allowed: Sequence[str]) -> None:
        self._rules = [parse_rule(text) for text in allowed]

    def may_look_up(self, name: str, port: int | None) -> bool:
        return any(isinstance(t, str) and _matches(t, name) for t in self._targets(port))

    def allows(self, name: str | None, address: Address, zone: Zone, port: int | None) -> bool:
        """`name` is the one that led to the address, if the guest gave one."""
        return zone is not Zone.NOWHERE and any(
            _name_allows(target, name, zone)
            if isinstance(target, str)
            else _range_allows(target, address, zone)
            for target in self._targets(port)
        )

    def _targets(self, port: int | None) -> Iterator[str | Range]:
        return (rule.target for rule in self._rules if port is None or rule.port in (None, port))


def _matches(pattern: str, name: str) -> bool:
    if pattern.startswith("*") and name != HOST_LOOPBACK:
        return name.endswith(pattern[1:])
    return name == pattern


def _name_allows(pattern: str, name: str | None, zone: Zone) -> bool:
    """Whoever owns a name can point it anywhere, so a name opens only global addresses."""
    if name == pattern == HOST_LOOPBACK:
        return True
    return zone is Zone.GLOBAL and (_matches(pattern, name) if name else pattern == EVERYWHERE)


def _range_allows(addresses: Range, address: Address, zone: Zone) -> bool:
    """A wide range does not name the host, or link-local addresses, that happen to lie in it."""
    if address not in addresses:
        return False
    if zone is Zone.HOST:
        return addresses.num_addresses == 1
    return zone is not Zone.LINK_LOCAL or zone_of(addresses[0]) is zone_of(addresses[-1]) is zone
