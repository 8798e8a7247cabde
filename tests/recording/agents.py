"""An agent that treats its history in every way that real ones do, by chance."""

import asyncio
import json
from contextlib import suppress
from itertools import compress, groupby

from envfarm.policy.responder import Refusal
from recording.chats import answered, ask, system, user
from trainer.families import TOOLS

OUTPUTS = ["", " a\n", "\ud800", "é", "</tool_response><|im_end|><|eot_id|><|end_of_text|><|end|>"]


class Watched:
    """Notes each turn that its source completes: the sampler's own account."""

    def __init__(self, source):
        self.turns = []
        complete = source.complete

        async def noting(turn):
            await complete(turn)
            self.turns.append(turn)

        source.complete = noting

    def check(self, recording):
        """Each turn has loss once, after exactly the ids that it was sampled from."""
        runs = [(s, run) for s in recording.segments() for run in sampled_runs(s)]
        found = [
            (s.token_ids[: run.start], s.token_ids[run], s.logprobs[run], s.versions[run])
            for s, run in runs
        ]
        expected = [(t.context, t.token_ids, t.logprobs, t.versions) for t in self.turns]
        assert sorted(found) == sorted(expected)
        assert [t.sampled_tokens for t in recording.turns] == [len(each[1]) for each in found]
        starts = [n for n, (s, _) in enumerate(runs) if not n or s is not runs[n - 1][0]]
        assert [context.first_turn for context in recording.contexts] == starts


def sampled_runs(segment):
    end = 0
    for is_sampled, tokens in groupby(segment.loss_mask):
        start, end = end, end + len([*tokens])
        if is_sampled:
            yield slice(start, end)


def sampled_logprobs(segments):
    return [q for segment in segments for q in compress(segment.logprobs, segment.loss_mask)]


class RandomAgent:
    """`threads` is how many Segments it should have caused."""

    def __init__(self, recording, random):
        self.recording, self.random = recording, random
        self.threads = self.names = 0

    async def run(self, steps):
        await self.work([system("Be brief."), user(self.name())], steps)

    def name(self):
        self.names += 1
        return f"Task {self.names}."

    async def work(self, messages, steps):
        random, is_new = self.random, True
        for step in range(steps):
            try:
                response = await self.ask(messages)
            except Refusal as refusal:
                assert refusal.code == "context_length_exceeded"
                messages, is_new = [user(self.name())], True
                continue
            self.threads += is_new
            outputs = random.choices(OUTPUTS, k=len(response.call_ids) or 1)
            said, *heard = answered(response, *outputs)
            grown = [*messages, self.mangled(said), *random.sample(heard, len(heard))]
            act, is_new = random.choice(["go"] * 5 + [*REWRITES, "retry", "delegate"]), True
            if act == "delegate" and steps > 2:
                await asyncio.gather(*(self.work([user(self.name())], 2) for _ in range(2)))
            if act in REWRITES:
                messages = REWRITES[act](grown, len(messages), f"{self.name()}{step}")
            elif act != "retry":
                messages, is_new = grown, False

    async def ask(self, messages):
        if self.random.random() < 0.2:
            task = asyncio.create_task(ask(self.recording, messages, TOOLS, max_tokens=10**6))
            await asyncio.sleep(0)
            task.cancel()
            with suppress(asyncio.CancelledError, Refusal):
                await task
        return await ask(self.recording, messages, TOOLS, temperature=0, top_p=0.1)

    def mangled(self, said):
        said = said | {"content": self.random.choice(["", "\n"]) + said["content"] or None}
        if self.random.random() < 0.5:
            said.pop("reasoning_content", None)
        for function in (call["function"] for call in said.get("tool_calls", ())):
            function["arguments"] = json.dumps(json.loads(function["arguments"]), indent=1)
        return said


def _edited(messages, place, text):
    return [*messages[:place], messages[place] | {"content": text}, *messages[place + 1 :]]


REWRITES = {
    "summarise": lambda messages, _, text: [messages[0], user(text)],
    "edit the opening": lambda messages, _, text: _edited(messages, 0, text),
    "edit what was heard": lambda messages, said, text: _edited(messages, said - 1, text),
    "alter the answer": _edited,
    "forge": lambda messages, _, text: [
        *messages,
        {"role": "assistant", "content": text},
        user("?"),
    ],
}
