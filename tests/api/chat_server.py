"""A scripted server that is as strict about a history as the strictest real ones."""

import json
import re
from contextlib import asynccontextmanager

from envfarm.config import Sampling
from envfarm.harness.summary import SUMMARY_REQUEST
from envfarm.policy.openai.policy import OpenAIPolicy
from envfarm.policy.protocol import Prompt
from judge.mock_server import Server, completion
from support import FIXED, add_task, run_group

TOOLS = [{"type": "function", "function": {"name": "submit", "parameters": {}}}]


def wire_call(name, arguments=None, id="call_1", **fields):
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    function = {"name": name, "arguments": arguments}
    return {"id": id, "type": "function", "function": function, **fields}


FIX = wire_call("write_file", {"path": "calc.py", "content": FIXED}, id="fix")
SUBMIT = wire_call("submit", id="end")


def calling(*calls, finish_reason="tool_calls", **fields):
    return completion(None, finish_reason, tool_calls=list(calls), **fields)


def check_history(messages):
    json.dumps(messages, ensure_ascii=False, allow_nan=False).encode()
    awaited, last = [], None
    for message in messages:
        role, calls = message["role"], message.get("tool_calls", [])
        assert (message["content"] or "").strip() or calls or role == "tool"
        if role == "tool":
            assert message["content"] and message["tool_call_id"] == awaited.pop(0)
        else:
            assert not awaited and role != last and (last, role) != ("tool", "user")
            awaited = [call["id"] for call in calls]
            assert all(awaited) and len(set(awaited)) == len(awaited)
        for function in (call["function"] for call in calls):
            assert re.fullmatch(r"[\w-]{1,64}", function["name"], re.ASCII)
            arguments = json.loads(function["arguments"])
            assert isinstance(arguments, dict)
            json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
        last = role
    assert not awaited and last != "assistant"


class ChatServer(Server):
    def __init__(self):
        super().__init__()
        self.answer = lambda request: calling(SUBMIT)
        self.bad_histories = []

    async def handle(self, http):
        messages = (await http.json())["messages"]
        try:
            check_history(messages)
        except Exception:
            self.bad_histories.append(messages)
        return await super().handle(http)


def size_of(request):
    """Denser than the client's estimate, as output full of numbers is."""
    return len(json.dumps([request["messages"], request["tools"]])) // 3


def asks_for_a_summary(request):
    return request["messages"][-1]["content"] == SUMMARY_REQUEST


@asynccontextmanager
async def api_policy(turn_tokens=None, **api):
    sampling = {"api": api} | ({"turn_tokens": turn_tokens} if turn_tokens else {})
    policy = OpenAIPolicy("tiny", Sampling.model_validate(sampling))
    try:
        await policy.open()
        yield policy
    finally:
        await policy.close()


def converse(policy, max_tokens=32768, instruction="Fix add.", **fields):
    fields = {"summary_request": SUMMARY_REQUEST} | fields
    task = add_task(instruction=instruction)
    return policy.converse(Prompt(task, "Be brief.", TOOLS, max_tokens, seed=0, **fields))


async def play(farm, api=None, task=None, **settings):
    async with api_policy(**api or {}) as policy:
        return (await run_group(farm, task or add_task(), policy, **settings)).episodes[0]
