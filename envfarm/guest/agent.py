"""Serves the host's requests. One thread: file calls run in place, and commands run beside it."""

import os
import time
from collections.abc import Callable

from envfarm.guest import (
    editing,
    files,
    inventory,
    protocol,
    reading,
    search,
    sources,
    trees,
    users,
)
from envfarm.guest.caller import Caller, Deferred, Immediate
from envfarm.guest.commands import Commands
from envfarm.guest.freezer import Freezer
from envfarm.guest.groups import Groups
from envfarm.guest.jobs import Jobs
from envfarm.guest.loop import READ, Loop
from envfarm.guest.network import Network
from envfarm.guest.parcels import Parcels
from envfarm.guest.port import Port
from envfarm.guest.processes import Processes
from envfarm.guest.protocol import Header, Reply
from envfarm.guest.sessions import Sessions
from envfarm.guest.streams import Streams
from envfarm.guest.watcher import Watcher


class Agent:
    """Made before the move into the task's root. With no `reseed`, the kernel is the host's."""

    def __init__(
        self, port: Port, groups: Groups, watcher: Watcher, reseed: Callable[[bytes], None] | None
    ) -> None:
        self._port = port
        self._reseed = reseed
        self._loop = Loop()
        self._callers: set[Caller] = set()
        self._processes = Processes(self._loop, groups)
        parcels = Parcels()
        commands, streams = Commands(self._loop, self._processes, parcels), Streams(self._loop)
        sessions, network = Sessions(self._processes, streams), Network(self._loop, streams)
        self._commands, self._jobs = commands, Jobs(self._loop, self._processes)
        self._stateful = (commands, parcels, self._jobs, sessions, network, streams)
        freezer = Freezer(self._jobs, self._processes, groups)
        self._immediate: dict[str, Immediate] = {
            "ping": lambda: ({}, b""),
            "wake": self._wake,
            "sync": self._sync,
            "kill": self._kill,
            "kill_all": self._processes.kill_all,
            "adopt": self._processes.adopt,
            "start_service": commands.start_service,
            "service_status": commands.service_status,
            "stage": parcels.stage,
            "collect": parcels.collect,
            "discard": parcels.discard,
            "read": files.read,
            "read_lines": reading.read_lines,
            "write": files.write,
            "edit": editing.edit,
            "list": files.list_directory,
            "glob": search.find_paths,
            "grep": search.find_lines,
            "sources": sources.find_sources,
            "inventory": inventory.list_files,
            "put": trees.put,
            "date": trees.date,
            "hand_over": users.hand_over,
            "mark": watcher.mark,
            "changes": watcher.changes,
            "shut_down": streams.shut_down,
            "close": streams.close,
            **freezer.immediate,
            **sessions.immediate,
            **network.immediate,
        }
        self._deferred: dict[str, Deferred] = {
            "hold": self._hold,
            "exec": commands.start,
            "resume": commands.resume,
            "start_job": self._jobs.start,
            "poll_job": self._jobs.poll,
            "stop_job": self._jobs.stop,
            "receive": streams.receive,
            "send": streams.send,
            **sessions.deferred,
            **network.deferred,
        }

    def serve(self) -> None:
        self._loop.watch(self._port.descriptor, READ, self._serve_request)
        self._loop.run()

    def _serve_request(self) -> None:
        prefix = self._port.receive(protocol.PREFIX.size)
        call_id, header_size, payload_size = protocol.decode_prefix(prefix)
        body = self._port.receive(header_size + payload_size)
        header = protocol.decode_header(body[:header_size])
        if payload_size:
            header["data"] = body[header_size:]
        self._callers.add(caller := Caller(call_id, self._send))
        try:
            self._dispatch(caller, header.pop("op"), header)
        except Exception as error:
            caller.fail(error)

    def _dispatch(self, caller: Caller, operation: str, arguments: Header) -> None:
        if (now_ns := arguments.pop("now_ns", None)) and self._reseed:
            time.clock_settime_ns(time.CLOCK_REALTIME, now_ns)
        if arguments.pop("is_clone", False):
            # Commands go on in a clone, but their replies belong to the parent's host.
            self._callers = {caller}
            for part in self._stateful:
                part.forget_callers()
        if operation in self._deferred:
            self._deferred[operation](caller, **arguments)
        elif ids := arguments.pop("acting_as", None):
            with users.acting_as(ids):
                reply = self._immediate[operation](**arguments)
            caller.answer(*reply)
        else:
            caller.answer(*self._immediate[operation](**arguments))

    def _hold(self, caller: Caller) -> None:
        """Stays silent until the next request, so that a snapshot holds no half-sent frame."""
        caller.answer({})
        self._loop.unwatch(self._port.descriptor)
        self._port.outlast_snapshot()
        self._loop.watch(self._port.descriptor, READ, self._serve_request)
        self._serve_request()

    def _kill(self, target: int) -> Reply:
        """The host will wait no longer for that call."""
        self._jobs.release(target)
        return self._commands.kill(target)

    def _wake(self, data: bytes) -> Reply:
        if self._reseed:
            self._reseed(data)
        return {}, b""

    def _sync(self) -> Reply:
        """Otherwise each clone would write the same dirty pages to its own disk."""
        if self._reseed:
            os.sync()
        return {}, b""

    def _send(self, caller: Caller, header: Header, payload: bytes) -> None:
        if caller in self._callers:
            if self._processes.is_busy():
                header = header | {"busy": True}
            frame = protocol.encode(caller.id, header, payload)
            self._callers.remove(caller)
            self._port.send(frame)
