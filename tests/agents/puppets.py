"""A model that says what a test tells it to, when the test tells it to."""

import asyncio
import shlex
from pathlib import Path

from envfarm.policy.protocol import Reply
from envfarm.policy.responder import Response
from envfarm.policy.scripted import NoopPolicy
from envfarm.policy.threads import Draft
from support import add_task, run_group

PROGRAM = Path(__file__).with_name("little_agent.py").read_text()
COMMAND = 'exec python3 -Sc "$PROGRAM"'
FIX = "sed -i 's/a - b/a + b/' calc.py"


def python(code):
    """A command that has the little agent's `ask`."""
    start = "import os; exec(os.environ['PROGRAM'].partition('def main')[0])\n"
    return f"python3 -Sc {shlex.quote(start + code)}"


HELLO = "ask([{'role': 'user', 'content': 'hello'}])"


def agent_task(*graders, command=COMMAND, env=None, **fields):
    env = {"PROGRAM": PROGRAM, **(env or {})}
    return add_task(*graders, **{"agent": {"command": command}, "env": env} | fields)


class Puppet(NoopPolicy):
    """Each line is a text, an error to raise, or an async function that gives one of those."""

    def __init__(self, *lines):
        self.lines = list(lines)
        self.heard = []

    def thread(self, max_tokens):
        return _Thread(self)


class _Thread:
    tokens = 0

    def __init__(self, puppet):
        self.puppet = puppet

    async def answer(self, request):
        self.puppet.heard.append(request.messages[-1]["content"])
        line = self.puppet.lines.pop(0) if self.puppet.lines else "done"
        if isinstance(line := await line() if callable(line) else line, Exception):
            raise line
        reply = Reply(text=line, sampled_tokens=1)
        return Draft(Response(reply, [], "stop", 1), reply, lambda: None, 0)

    def segments(self):
        return []

    def release(self):
        pass


def after(seconds, line):
    return lambda: asyncio.sleep(seconds, line)


async def play(farm, task, puppet, **settings):
    settings.setdefault("errors", {"retries": 0})
    return (await run_group(farm, task, puppet, **settings)).episodes[0]
