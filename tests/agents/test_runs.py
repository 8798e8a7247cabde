"""An agent program under `openai:`, against a scripted server."""

import asyncio
import json

import pytest

from agents.puppets import FIX, PROGRAM, agent_task, play, python
from api.chat_server import ChatServer, api_policy, calling, wire_call
from judge.conftest import no_real_server  # noqa: F401
from judge.mock_server import completion, serving
from support import ADD_TOML, add_task_folder, envfarm, read_rows, write_files

pytestmark = pytest.mark.vm

KEY = "sk-very-secret-key"
# It asks as the official client does, twice on one connection, and prints each raw stream.
STREAMER = """
connection = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
headers = {"Authorization": "Bearer unused", "Accept-Encoding": "gzip, deflate"}
body = {"model": "any", "messages": [{"role": "user", "content": "hi"}], "stream": True}
body |= {"stream_options": {"include_usage": True}, "usage": {"include": True}, "top_k": 5}
for extra in ({}, {"functions": [{"name": "ls"}]}):
    connection.request("POST", "/v1/chat/completions", json.dumps(body | extra), headers)
    print(json.dumps(connection.getresponse().read().decode()))
"""


@pytest.fixture
async def server(no_real_server, monkeypatch):  # noqa: F811
    async with serving(ChatServer()) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        server.answer = lambda _: completion("done")
        yield server


async def test_the_key_stays_on_the_host(sandboxes, server):
    look = "env; cat /proc/[0-9]*/environ | tr '\\0' ' '"
    server.script = [completion(look), completion(f"{FIX} # {KEY}")]
    async with api_policy() as policy:
        episode = await play(sandboxes, agent_task(), policy)
    assert episode.reward == 1 and server.http[0].headers["Authorization"] == f"Bearer {KEY}"
    assert "OPENAI_API_KEY=unused" in episode.turns[0].feedback
    assert KEY not in episode.model_dump_json() and server.url not in episode.model_dump_json()


async def test_a_stream_suits_the_official_client_and_odd_keys_are_passed_over(sandboxes, server):
    from openai.lib.streaming.chat import ChatCompletionStreamState
    from openai.types.chat import ChatCompletionChunk

    server.script = [calling(wire_call("shell", {"command": "ls é"}))]
    async with api_policy() as policy:
        episode = await play(sandboxes, agent_task(command=python(STREAMER)), policy)
    stream, refusal = map(json.loads, episode.agent.output.splitlines())
    *events, last = (event.removeprefix("data: ") for event in stream.strip().split("\n\n"))
    state = ChatCompletionStreamState()
    for event in events:
        state.handle_chunk(ChatCompletionChunk.model_validate_json(event))
    whole = state.get_final_completion()
    [call] = whole.choices[0].message.tool_calls
    assert (last, whole.usage.completion_tokens) == ("[DONE]", 3)
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "shell",
        {"command": "ls é"},
    )
    [sent] = server.requests
    assert not sent.keys() & {"usage", "top_k"}
    assert json.loads(refusal)["error"]["param"] == "functions"


@pytest.mark.heavy
async def test_a_resume_refuses_another_agent(sandboxes, server, tmp_path):
    config = 'tasks = "add"\npolicy = "openai:tiny"\ngroup_size = 1\nfarm.backend = "process"\n'
    config += '[harness.agent]\ncommand = "python3 -S /opt/agent/a.py"\nimage = "agent/Dockerfile"'
    files = {"agent/Dockerfile": "FROM scratch\nCOPY a.py /opt/agent/", "agent/a.py": PROGRAM}
    write_files(tmp_path, files | {"run.toml": config})
    add_task_folder(tmp_path / "add", ADD_TOML)
    server.script, out = [completion(FIX)], tmp_path / "run"

    async def run(*options):
        return await asyncio.to_thread(
            envfarm, "run", tmp_path / "run.toml", "--out", out, *options
        )

    assert (first := await run()).returncode == 0, first.stderr
    assert [row["reward"] for row in read_rows(out / "episodes.jsonl")] == [1]
    facts = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(json.dumps(facts | {"status": "running"}))
    write_files(tmp_path, {"agent/a.py": f"{PROGRAM}\n# changed"})
    refused = await run("--resume")
    assert refused.returncode == 2 and "Dockerfile has changed" in refused.stderr
