"""Looks names up and connects for one guest. It connects only to an address that it checked."""

import asyncio
import errno
import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import psutil

from envfarm.errors import FarmError
from envfarm.farm.firewall import Address, Firewall, Zone, parse_address, zone_of
from envfarm.network_rules import HOST_LOOPBACK, host_name

CONNECT_SECONDS = 15
_MOST_ADDRESSES = 16
_MOST_ATTEMPTS = 4
_LOOKUPS_PER_VM = 4
_LOOPBACK = (ip_address("127.0.0.1"), ip_address("::1"))
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

# In asyncio's own pool, a guest's slow lookups would hold up snapshots and the cache.
_resolvers = ThreadPoolExecutor(64, thread_name_prefix="envfarm-resolver")


class Refused(Exception):
    """Says why, in words that hold nothing unchecked from the guest."""


class Dialer:
    def __init__(self, allowed: Sequence[str]) -> None:
        self._firewall = Firewall(allowed)
        self._lookups = asyncio.Semaphore(_LOOKUPS_PER_VM)

    async def find(self, host: str, port: int | None) -> list[Address]:
        """The allowed addresses of a name or an address; at least one."""
        name = host_name(host)
        if name and self._firewall.may_look_up(name, port):
            found = await self._resolve(name)
        elif "%" not in host and (address := parse_address(host)):
            found = [address]
        else:
            raise Refused("no rule allows it")
        zones = _zones(found)
        if allowed := [a for a, z in zones.items() if self._firewall.allows(name, a, z, port)]:
            return allowed
        if not name:
            raise Refused(f"no rule allows it, and it is {zones[found[0]].value}")
        raise Refused(f"no rule allows {found[0]}, where it leads: {zones[found[0]].value}")

    async def connect(self, host: str, port: int) -> socket.socket:
        for address in (await self.find(host, port))[:_MOST_ATTEMPTS]:
            try:
                return await _connect(address, port)
            except OSError as error:
                _raise_if_short(error)
                problem = os.strerror(error.errno) if error.errno else "no answer"
        raise Refused(f"it is allowed, but the host cannot connect: {problem}")

    async def _resolve(self, name: str) -> list[Address]:
        if name == HOST_LOOPBACK:
            return list(_LOOPBACK)
        async with self._lookups:
            return await asyncio.get_running_loop().run_in_executor(_resolvers, _look_up, name)


def _look_up(name: str) -> list[Address]:
    """IPv4 first, since many hosts have an IPv6 route that leads nowhere."""
    try:
        records = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except OSError as error:
        _raise_if_short(error)
        raise Refused(f"it is allowed, but the host cannot look it up: {error.strerror}") from None
    addresses = filter(None, (parse_address(str(record[4][0])) for record in records))
    return sorted(addresses, key=lambda address: address.version)[:_MOST_ADDRESSES]


def _raise_if_short(error: OSError) -> None:
    """A refusal would cost the policy its reward for the farm's load."""
    if error.errno in _SHORTAGES:
        raise FarmError(f"the host cannot serve a VM's network: {error.strerror}")


def _zones(addresses: Sequence[Address]) -> dict[Address, Zone]:
    try:
        own = _own_addresses()
    except OSError as error:
        raise FarmError(f"the host cannot list its own addresses: {error.strerror}") from None
    return {address: Zone.HOST if address in own else _zone(address) for address in addresses}


def _zone(address: Address) -> Zone:
    zone = zone_of(address)
    return Zone.HOST if zone is not Zone.NOWHERE and _is_routed_to_the_host(address) else zone


def _own_addresses() -> set[Address | None]:
    """Read each time, since they change."""
    entries = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    return {parse_address(entry.address.partition("%")[0]) for entry in entries}


def _is_routed_to_the_host(address: Address) -> bool:
    """A local route gives a host addresses that no interface lists. This sends nothing."""
    try:
        with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
            probe.connect((str(address), 9))
            return parse_address(probe.getsockname()[0]) == address
    except OSError as error:
        _raise_if_short(error)
        return False


async def _connect(address: Address, port: int) -> socket.socket:
    connection = socket.socket(_family(address))
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        async with asyncio.timeout(CONNECT_SECONDS):
            await asyncio.get_running_loop().sock_connect(connection, (str(address), port))
    except BaseException:
        connection.close()
        raise
    return connection


def _family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6
