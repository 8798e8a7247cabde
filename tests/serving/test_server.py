"""The queue, the guards and the command, on a socket of the test's own."""

import asyncio
import resource
import signal
import subprocess
from contextlib import asynccontextmanager

import pytest

from envfarm.config.serve import Serve
from envfarm.errors import InputError
from envfarm.policy.protocol import Call, Reply
from envfarm.policy.responder import Piece
from envfarm.serving import access
from envfarm.serving.queueing import Queued
from envfarm.serving.server import listening
from serving.scripted import HELLO, Scripted, post, until
from support import ENVFARM, envfarm

KEY = b"a-key-for-this-test"


@asynccontextmanager
async def server(responder, key=None, **settings):
    """Yields a way to send a request on a new connection, and the queue."""
    queue, writers = Queued(responder, running=1, waiting=1), []

    async def send(request):
        reader, writer = await asyncio.open_connection(*address)
        writers.append(writer)
        writer.write(request)
        return reader, writer

    with access.listen("127.0.0.1", 0) as listener:
        address = listener.getsockname()
        async with listening(listener, queue, "m", Serve(**settings), key, dict):
            yield send, queue
    for writer in writers:
        writer.close()


async def status(sent):
    reader, _ = await sent
    return int((await reader.readline()).split()[1])


async def test_a_full_queue_says_429_until_a_client_leaves():
    (responder := Scripted()).gate.clear()
    async with server(responder) as (send, queue):
        (_, first), (second, _) = [await send(post(HELLO)) for _ in range(2)]
        await until(lambda: queue.taken == 2)
        refused = await (await send(post(HELLO | {"stream": True})))[0].read()
        assert b" 429 " in refused and b"Retry-After: 1" in refused and responder.running == 1
        first.close()
        await until(lambda: len(responder.requests) == 2)
        assert queue.taken == 1
        responder.gate.set()
        assert b"Hello" in await second.read()


async def test_with_no_key_only_programs_on_this_machine_are_answered():
    async with server(responder := Scripted()) as (send, _):
        for headers in ("Host: other.test\r\n", "Host: localhost\r\nOrigin: http://other.test\r\n"):
            assert await status(send(post(HELLO, headers=headers))) == 403
        assert not responder.requests
        assert await status(send(post(HELLO, headers="Host: [::1]:9\r\n"))) == 200


async def test_a_key_guards_all_but_the_health_route():
    async with server(Scripted(), KEY) as (send, _):
        for offered, expected in (("", 401), ("é", 401), (KEY.decode(), 200)):
            headers = f"Host: other.test\r\nAuthorization: Bearer {offered}\r\n"
            assert await status(send(post(HELLO, headers=headers))) == expected
        assert await status(send(b"GET /v1/models HTTP/1.0\r\n\r\n")) == 401
        assert await status(send(b"GET /health HTTP/1.0\r\n\r\n")) == 200


def test_off_loopback_a_key_is_required(monkeypatch):
    with pytest.raises(InputError, match="not loopback, so set an API key in ENVFARM_API_KEY"):
        access.key_for("0.0.0.0")
    monkeypatch.setenv("ENVFARM_API_KEY", KEY.decode() + "\r")
    with pytest.raises(InputError, match="printable") as caught:
        access.key_for("0.0.0.0")
    assert KEY.decode() not in str(caught.value)


@pytest.mark.heavy
async def test_the_clients_stream_helper_sees_each_call_end_though_choices_begin_out_of_order():
    from serving.rig import client_for

    class SecondFirst(Scripted):
        async def chat(self, request, listener=None):
            if request.decoding.seed == 0:
                await until(lambda: self.requests)
            return await super().chat(request, listener)

    queue = Queued(SecondFirst(reply=Reply("Hello", [Call("ls"), Call("pwd")])), 2, 0)
    with access.listen("127.0.0.1", 0) as listener:
        async with (
            listening(listener, queue, "m", Serve(), None, dict),
            client_for(f"http://127.0.0.1:{listener.getsockname()[1]}/v1") as client,
            client.chat.completions.stream(model="", n=2, seed=0, **HELLO) as stream,
        ):
            ended = [event.name async for event in stream if event.type.endswith("arguments.done")]
    assert sorted(ended) == ["ls", "ls", "pwd", "pwd"]
    choices = stream.current_completion_snapshot.choices
    assert [(each.index, each.message.content) for each in choices] == [(0, "Hello"), (1, "Hello")]


@pytest.mark.heavy
async def test_slow_clients_are_dropped():
    (responder := Scripted([Piece("x" * 2**20)] * 32)).gate.clear()
    async with server(responder, client_seconds=0.3) as (send, queue):
        assert await status(send(post(HELLO)[:-1])) == 408
        assert await (await send(b"GET /health HT"))[0].read() == b""
        await send(post(HELLO | {"stream": True}))
        await until(lambda: responder.requests and not queue.taken)


@pytest.mark.heavy
async def test_a_body_of_unknown_length_is_bounded_too():
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked"
    async with server(Scripted()) as (send, _):
        chunks = (b"100000\r\n" + b" " * 2**20 + b"\r\n") * 9
        assert await status(send(head + b"\r\n\r\n" + chunks + b"0\r\n\r\n")) == 413


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--policy", "openai:x"], "policy openai has no model of its own to serve"),
        (["--policy", "hf:x", "--set", "serve.queu=1"], "did you mean 'queue'"),
    ],
)
def test_bad_input_is_one_line(arguments, message):
    result = envfarm("serve", *arguments)
    assert result.returncode == 2 and message in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.heavy
async def test_the_command_takes_a_runs_config_and_drains_on_sigterm(tiny, tmp_path):
    from serving.rig import HI, client_for

    config = tmp_path / "run.toml"
    config.write_text(
        f'tasks = "t"\npolicy = "hf:{tiny}"\n[sampling]\nturn_tokens = 9\nthreads = 1'
    )
    few_files = ["sh", "-c", 'ulimit -Sn 100 && exec "$@"', "sh"]
    command = [*few_files, *ENVFARM, "serve", config, "--set", "sampling.turn_tokens=120"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            async with client_for(process.stdout.readline().strip()) as client:
                assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE)[0] > 100
                options = {"temperature": 0, "stream_options": {"include_usage": True}}
                create = client.chat.completions.create
                stream = await create(model="", messages=HI, stream=True, **options)
                process.send_signal(signal.SIGTERM)
                assert [chunk async for chunk in stream][-1].usage.completion_tokens == 120
            assert process.wait(60) == 0
        finally:
            process.kill()
