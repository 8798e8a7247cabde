"""The guest's network interface: a TUN device with the default route. The agent is its far end."""

import ctypes
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from envfarm.guest import packets

# From the range that is set aside for benchmarks, so that it hides no real network.
ADDRESS = "198.18.0.2"

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_UP, _IFF_TUN, _IFF_NO_PI, _IFF_VNET_HDR = 0x1, 0x1, 0x1000, 0x4000
_TUN_F_CSUM = 0x1
_SIOCADDRT, _SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFMTU = 0x890B, 0x8914, 0x8916, 0x8922
_RTF_UP = 0x1
# Each packet costs a turn of Python, so they are as large as they can be.
_MTU = 65520
# A virtio-net header. The first says that the TCP checksum is yet to be made, so none is checked.
_UNCHECKED = struct.pack("BBHHHH", 1, 0, 0, 0, packets.HEADER_BYTES, 16)
_CHECKED = bytes(len(_UNCHECKED))


def find_devices() -> int | None:
    """The folder with the TUN device, which the task's root does not have."""
    try:
        return os.open("/dev/net", os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return None


class Tunnel:
    def __init__(self, devices: int | None) -> None:
        self.descriptor = _open_device(devices)
        try:
            request = struct.pack("16sH22x", b"eth%d", _IFF_TUN | _IFF_NO_PI | _IFF_VNET_HDR)
            name = fcntl.ioctl(self.descriptor, _TUNSETIFF, request)[:16]
            fcntl.ioctl(self.descriptor, _TUNSETOFFLOAD, _TUN_F_CSUM)
            _configure(name)
        except OSError:
            self.close()
            raise

    def receive(self, most: int) -> Iterator[bytes]:
        """The packets that are waiting. Raises `OSError` if the task deleted the interface."""
        with suppress(BlockingIOError):
            for _ in range(most):
                yield os.read(self.descriptor, len(_CHECKED) + _MTU)[len(_CHECKED) :]

    def send(self, packet: bytes | None) -> None:
        """Like any network, it drops what it cannot deliver."""
        if packet:
            header = _UNCHECKED if packets.protocol(packet) == packets.TCP else _CHECKED
            with suppress(OSError):
                os.writev(self.descriptor, (header, packet))

    def close(self) -> None:
        """The interface and its route go with it."""
        os.close(self.descriptor)


def _open_device(devices: int | None) -> int:
    """Only a sandbox can fail here, since its device is the host's."""
    need = "the process backend needs to open the host's /dev/net/tun"
    if devices is None:
        raise OSError(errno.ENODEV, f"{need}, and there is none")
    try:
        return os.open("tun", os.O_RDWR | os.O_NONBLOCK, dir_fd=devices)
    except OSError as error:
        raise OSError(error.errno, f"{need}: {error.strerror}") from None


def _configure(name: bytes) -> None:
    device, anywhere = ctypes.create_string_buffer(name), _socket_address("0.0.0.0")
    route = (anywhere, anywhere, anywhere, _RTF_UP, ctypes.addressof(device))
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFMTU, struct.pack("16si20x", name, _MTU))
        fcntl.ioctl(control, _SIOCSIFADDR, struct.pack("16s24s", name, _socket_address(ADDRESS)))
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", name, _IFF_UP))
        fcntl.ioctl(control, _SIOCADDRT, struct.pack("8x16s16s16sH30xP24x", *route))


def _socket_address(address: str) -> bytes:
    return struct.pack("H2x4s8x", socket.AF_INET, socket.inet_aton(address))
