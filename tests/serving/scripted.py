"""A responder that says what it is told to, and a guest's end of a connection to it."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager, suppress

from envfarm.policy.protocol import Reply
from envfarm.policy.responder import Piece, Response
from envfarm.serving.connections import serve_connection

HELLO = {"messages": [{"role": "user", "content": "hi"}]}


class Scripted:
    def __init__(self, pieces=(Piece("Hel"),), reply=Reply("Hello", sampled_tokens=2), error=None):  # noqa: B008
        self.pieces, self.reply, self.error = pieces, reply, error
        self.requests = []
        self.running = 0
        self.gate = asyncio.Event()
        self.gate.set()

    async def chat(self, request, listener=None):
        self.requests.append(request)
        self.running += 1
        try:
            for piece in self.pieces if listener else ():
                listener(piece)
                await asyncio.sleep(0)
            await self.gate.wait()
        finally:
            self.running -= 1
        if self.error:
            await asyncio.sleep(0.01)
            raise self.error
        ids = [f"call_{i}" for i, call in enumerate(self.reply.calls) if not call.malformed]
        return Response(self.reply, ids, "tool_calls" if ids else "stop", 7, versions=[3, 4])


def post(body, path="/v1/chat/completions", headers="Host: localhost\r\n"):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.0\r\n{headers}Content-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


@asynccontextmanager
async def connected(responder):
    ours, theirs = socket.socketpair()
    serving = asyncio.create_task(serve_connection(responder, theirs))
    reader, writer = await asyncio.open_connection(sock=ours)
    try:
        yield reader, writer, serving
    finally:
        writer.close()
        with suppress(asyncio.CancelledError):
            await serving


async def exchange(responder, request):
    """The status, and the JSON or the events."""
    async with connected(responder) as (reader, writer, _):
        writer.write(request)
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    status = int(head.split()[1])
    if b"text/event-stream" not in head:
        return status, json.loads(body)
    events = [line.removeprefix(b"data: ") for line in body.split(b"\n\n") if line]
    return status, [event if event == b"[DONE]" else json.loads(event) for event in events]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)
