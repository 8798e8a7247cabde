"""An OpenAI-compatible server on loopback that a test scripts, and attempts to put before it."""

import asyncio
import inspect
import json
import time
from contextlib import asynccontextmanager

from aiohttp import web

from envfarm import Attempt
from envfarm.config import ModelConfig
from envfarm.episode import Episode, Status, ToolCall, Turn
from envfarm.policy.models import Models
from envfarm_graders.rubric import Rubric
from support import FIXED, add_task


def completion(content, finish_reason="stop", tokens=(7, 3), logprobs=None, usage=None, **message):
    text = content if isinstance(content, str | list | None) else json.dumps(content)
    message = {"role": "assistant", "content": text, **message}
    choice = {"message": message, "finish_reason": finish_reason, "logprobs": logprobs}
    usage = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], **(usage or {})}
    return web.json_response({"choices": [choice], "usage": usage})


def failure(status, message="no", headers=None, **error):
    body = {"error": {"message": message, **error}}
    return web.json_response(body, status=status, headers=headers)


def verdicts(*holds, reason="because"):
    return {f"criterion_{n}": {"reason": reason, "holds": h} for n, h in enumerate(holds, 1)}


def fill(schema):
    """The first value that a schema allows, as a server that knows nothing of rubrics would."""
    if schema["type"] == "object":
        return {key: fill(inner) for key, inner in schema["properties"].items()}
    return schema.get("enum", [{"string": "text", "boolean": True}[schema["type"]]])[0]


def schema_of(request):
    return request["response_format"]["json_schema"]["schema"]


def agree(request):
    return completion(fill(schema_of(request)) if "response_format" in request else "hello")


def prompt_of(request):
    return "\n".join(message["content"] for message in request["messages"])


class Server:
    """Plays `script`, then asks `answer`. Each is a response, or a function of the request."""

    def __init__(self):
        self.script = []
        self.answer = agree
        self.requests = []
        self.http = []
        self.times = []

    async def handle(self, http):
        self.times.append(time.monotonic())
        request = await http.json()
        self.requests.append(request)
        self.http.append(http)
        step = self.script.pop(0) if self.script else self.answer
        response = step if isinstance(step, web.StreamResponse) else step(request)
        return await response if inspect.iscoroutine(response) else response


async def hang(request):
    await asyncio.Event().wait()


@asynccontextmanager
async def serving(server=None):
    server = server or Server()
    app = web.Application(client_max_size=1 << 26)
    app.router.add_post("/v1/chat/completions", server.handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        server.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        yield server
    finally:
        await runner.cleanup()


def judge_models(spec="openai:tiny", **settings):
    return Models({"judge": ModelConfig(spec=spec, **settings)})


def call(tool, output="ok", failed=False, **args):
    return ToolCall(tool=tool, args=args, output=output, failed=failed)


def episode(files=None, calls=(), text="", id="episode"):
    submission = {"calc.py": FIXED} if files is None else files
    turns = [Turn(text=text, tool_calls=list(calls))]
    return Episode(id=id, task="add", status=Status.FINISHED, turns=turns, submission=submission)


def attempt(models, files=None, calls=(), task=None, **fields):
    return Attempt(task or add_task(), episode(files, calls, **fields), farm=None, models=models)


def rubric(*weights, **keys):
    criteria = [{"text": f"point {n}", "weight": w} for n, w in enumerate(weights or [1], 1)]
    return Rubric(**{"criteria": criteria} | keys)
