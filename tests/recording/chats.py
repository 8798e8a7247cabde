"""Messages as clients write them, and a policy with set answers that needs no tokenizer."""

import asyncio
import json
from dataclasses import replace
from itertools import count, pairwise

from envfarm.config import Limits
from envfarm.policy.protocol import Call, Reply
from envfarm.policy.responder import ChatRequest, Decoding, Response
from envfarm.policy.threads import Draft, context_full
from envfarm.serving.recording import Recording


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


TOOLS = [tool("shell"), tool("submit")]
LS = Call("shell", {"command": "ls", "wait": 1.0, "all": True})


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def output(id_, text):
    return {"role": "tool", "tool_call_id": id_, "content": text}


def wire_call(id_, name, arguments):
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def echo(response):
    reply = response.reply
    made = zip(response.call_ids, [c for c in reply.calls if not c.malformed], strict=True)
    calls = [wire_call(id_, call.tool, call.args) for id_, call in made]
    optional = {"reasoning_content": reply.reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": reply.text} | {k: v for k, v in optional.items() if v}


def answered(response, *texts):
    """The echo of a response, and an output for each call or else a user's words."""
    outputs = [output(*each) for each in zip(response.call_ids, texts, strict=False)]
    return [echo(response), *(outputs or map(user, texts))]


OPENING = [system("Be brief."), user("Fix it.")]


async def ask(recording, messages=OPENING, tools=TOOLS, **decoding):
    return await recording.chat(ChatRequest(messages, tools, Decoding(**decoding)))


class Canned:
    """A reply may be an exception. A character is a token, and `gate` holds answers back."""

    def __init__(self, *replies):
        self.replies, self.numbers = list(replies), count()
        self.requests, self.released = [], []
        self.gate = asyncio.Event()
        self.gate.set()

    def thread(self, max_tokens):
        return _Thread(self, max_tokens)


class _Thread:
    def __init__(self, policy, max_tokens):
        self.policy, self.max_tokens, self.tokens = policy, max_tokens, 0

    async def answer(self, request):
        policy = self.policy
        used = self.tokens + sum(len(message["content"] or "") for message in request.messages)
        if used >= self.max_tokens:
            raise context_full(self.max_tokens)
        policy.requests.append(request)
        await policy.gate.wait()
        number = next(policy.numbers)
        reply = policy.replies.pop(0) if policy.replies else Reply(f"Answer {number}.")
        if isinstance(reply, Exception):
            raise reply
        reply = replace(reply, sampled_tokens=len(reply.text + reply.reasoning))
        ids = [f"id{number}-{n}" for n, call in enumerate(reply.calls) if not call.malformed]

        def keep():
            self.tokens = used + reply.sampled_tokens

        return Draft(Response(reply, ids, "stop", used), reply, keep, used + reply.sampled_tokens)

    def segments(self):
        return []

    def release(self):
        self.policy.released.append(self)


def record(policy=None, seed=0, **limits):
    return Recording(policy or Canned(), Limits(**limits), seed)


def sizes(recording):
    """The turns of each context."""
    firsts = [*(context.first_turn for context in recording.contexts), len(recording.turns)]
    return [end - start for start, end in pairwise(firsts)]
