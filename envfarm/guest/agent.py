"""The agent's loop. One thread: file calls run in place, and commands run beside it."""

import errno
import fcntl
import os
import select
import struct
import time
from collections.abc import Callable

from envfarm.guest import files, protocol, search, trees
from envfarm.guest.commands import Commands
from envfarm.guest.protocol import Header, Reply

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207


class Agent:
    def __init__(self, channel: int, task_cgroup: int) -> None:
        self._channel = channel
        self._random = os.open("/dev/urandom", os.O_RDWR)
        self._poller = select.epoll()
        self._poller.register(channel, select.EPOLLIN)
        self._commands = Commands(task_cgroup, self._poller, self._send)
        watcher = trees.Watcher()
        self._handlers: dict[str, Callable[..., Reply]] = {
            "wake": self._wake,
            "kill": self._commands.kill,
            "kill_all": self._commands.kill_all,
            "read": files.read,
            "write": files.write,
            "list": files.list_directory,
            "glob": search.find_paths,
            "grep": search.find_lines,
            "put": trees.put,
            "mark": watcher.mark,
            "changes": watcher.changes,
        }

    def serve(self) -> None:
        while True:
            # One event at a time, since handling it may close or reuse the others' descriptors.
            [(descriptor, _)] = self._poller.poll(maxevents=1)
            if descriptor == self._channel:
                self._serve_request()
            else:
                self._commands.on_ready(descriptor)

    def _serve_request(self) -> None:
        prefix = self._receive(protocol.PREFIX.size)
        call_id, header_size, payload_size = protocol.decode_prefix(prefix)
        body = self._receive(header_size + payload_size)
        header = protocol.decode_header(body[:header_size])
        operation = header.pop("op")
        if payload_size:
            header["data"] = body[header_size:]
        try:
            self._dispatch(call_id, operation, header)
        except OSError as error:
            message = error.strerror or str(error)
            self._send(call_id, ({"errno": error.errno or errno.EIO, "message": message}, b""))
        except Exception as error:
            message = str(error) or type(error).__name__
            self._send(call_id, ({"errno": errno.EINVAL, "message": message[:1000]}, b""))

    def _dispatch(self, call_id: int, operation: str, arguments: Header) -> None:
        if operation == "exec":
            self._commands.start(call_id, **arguments)
        elif operation == "resume":
            self._commands.resume(call_id, **arguments)
        elif operation == "hold":
            # Stay silent until the next request, so that a snapshot holds no half-sent frame.
            self._send(call_id, ({}, b""))
            self._serve_request()
        else:
            self._send(call_id, self._handlers[operation](**arguments))

    def _wake(self, now_ns: int, is_clone: bool, data: bytes) -> Reply:
        time.clock_settime_ns(time.CLOCK_REALTIME, now_ns)
        entropy = struct.pack("ii", 8 * len(data), len(data)) + data
        fcntl.ioctl(self._random, _RNDADDENTROPY, entropy)
        # Added entropy alone waits in a pool, and clones would repeat each other until then.
        fcntl.ioctl(self._random, _RNDRESEEDCRNG)
        if is_clone:
            self._commands.forget_callers()
        return {}, b""

    def _receive(self, size: int) -> bytes:
        received = bytearray()
        while len(received) < size:
            received += os.read(self._channel, min(size - len(received), 1 << 16))
        return bytes(received)

    def _send(self, call_id: int, reply: Reply) -> None:
        frame = memoryview(protocol.encode(call_id, *reply))
        while frame:
            frame = frame[os.write(self._channel, frame) :]
