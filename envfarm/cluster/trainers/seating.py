"""Numbers the ranks once Ray has placed them, and tells each where the others are."""

import ipaddress
import socket
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import psutil


class Spot(NamedTuple):
    """Where Ray has put a rank."""

    node: str
    address: str
    gpus: Sequence[str]


def environments(spots: Sequence[Spot], port: int) -> list[dict[str, str]]:
    """What torchrun would give each. The first rank listens at `port`."""
    gpus: dict[str, list[str]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    places = []
    for spot in spots:
        places.append(sizes[spot.node])
        sizes[spot.node] += 1
        gpus[spot.node] += spot.gpus
    return [
        {
            "RANK": str(rank),
            "WORLD_SIZE": str(len(spots)),
            "LOCAL_RANK": str(place),
            "LOCAL_WORLD_SIZE": str(sizes[spot.node]),
            "MASTER_ADDR": spots[0].address,
            "MASTER_PORT": str(port),
            # NCCL links two GPUs directly only if each rank sees both.
            "CUDA_VISIBLE_DEVICES": ",".join(gpus[spot.node]),
        }
        for rank, (spot, place) in enumerate(zip(spots, places, strict=True))
    ]


def interface_of(address: str) -> str | None:
    """Left alone, gloo takes the address of the host's name, which is often loopback."""
    try:
        if ipaddress.ip_address(address).is_loopback:
            return "lo"
    except ValueError:
        address = str(socket.getaddrinfo(address, None)[0][4][0])
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in (a.address for a in own)), None)
