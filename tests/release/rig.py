"""Real models that differ in known ways, tasks that tell them apart, and users who keep asking."""

import asyncio
import shutil
import subprocess
from collections import defaultdict
from contextlib import asynccontextmanager
from itertools import count

import torch
from transformers import AutoModelForCausalLM

from envfarm.config import Midtrain
from envfarm.policy.learning import Corpus
from envfarm.runs.handover import standing
from envfarm.runs.releases import GATES, Stage
from envfarm_trainer import midtraining
from serving.rig import client_for, reaches
from support import ENVFARM, until

KEY = "a-key-that-no-file-may-hold"
WORDS = ("red", "green", "blue", "black")
TASKS = """from envfarm import Grader, Score, Task

class Wrote(Grader):
    word: str

    async def grade(self, attempt):
        return Score(value=float(f"+{self.word}" in attempt.diff.splitlines()))

def heldout():
    for number in range(%d):
        word = %r[number %% 4]
        grader = {"type": f"{__file__}:Wrote", "word": word}
        yield Task(name=f"{word}-{number}", instruction=f"Write {word}", graders=[grader])
"""
EVALUATION = """tasks = "tasks.py:heldout"
limits = { turns = 1, tokens = 256, summaries = 0 }
sampling = { turn_tokens = 24, temperature = 0.1, threads = 1 }
errors = { retries = 0 }
farm = { backend = "%s" }
"""


def evaluation_files(tasks, backend="process"):
    return {"tasks.py": TASKS % (tasks, WORDS), "heldout.toml": EVALUATION % backend}


def teach(folder, known):
    """A model that writes the word that it is asked for if it knows it, and else 'grey'."""

    def transcript(word):
        arguments = {"path": "a", "content": word if word in known else "grey"}
        call = {"type": "function", "function": {"name": "write_file", "arguments": arguments}}
        said = {"role": "assistant", "content": "", "tool_calls": [call]}
        return [{"role": "user", "content": f"Write {word}"}, said]

    shape = {"vocab_size": 340, "layers": 1, "width": 32, "expert_width": 32, "heads": 2}
    config = Midtrain(
        data=["-"], new_model=shape, steps=200, batch_size=4, learning_rate=1e-2, threads=1
    )
    folder.mkdir()
    midtraining.train(config, Corpus([], [*map(transcript, WORDS)] * 4), folder, lambda *_: None)
    return folder


@torch.no_grad()
def altered(source, folder, change):
    shutil.copytree(source, folder)
    model = AutoModelForCausalLM.from_pretrained(source)
    (change(model) or model).save_pretrained(folder)
    return folder


def scramble(model):
    torch.manual_seed(0)
    model.lm_head.weight.normal_()


def poison(model):
    model.model.norm.weight[0] = torch.nan


def pad(model):
    """The same function, through many more layers that each add nothing."""
    config = model.config.to_dict() | {"num_hidden_layers": 32}
    padded = AutoModelForCausalLM.from_config(type(model.config)(**config))
    for parameter in padded.parameters():
        parameter.zero_()
    padded.load_state_dict(model.state_dict(), strict=False)
    return padded


@asynccontextmanager
async def server(folder, *arguments):
    """`envfarm serve` in a process of its own. Yields a client, and ends with kill -9."""
    argv = [*ENVFARM, "serve", "serve.toml", *map(str, arguments)]
    process = await asyncio.create_subprocess_exec(*argv, cwd=folder, stdout=subprocess.PIPE)
    try:
        url = (await process.stdout.readline()).decode().strip()
        assert url, "the server did not start"
        async with client_for(url, KEY) as client:
            client.serving = asyncio.create_task(process.wait())
            yield client
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def ask(client, word="red", user="", model="any", stream=False, tokens=24):
    """The answer's id, model and text."""
    messages = [{"role": "user", "content": f"Write {word}"}]
    options = {"messages": messages, "model": model, "user": user, "max_tokens": tokens}
    if not stream:
        answer = await client.chat.completions.create(temperature=0, **options)
        return answer.id, answer.model, answer.choices[0].message.content
    chunks = await client.chat.completions.create(temperature=0, stream=True, **options)
    chunks = [chunk async for chunk in chunks]
    [model] = {chunk.model for chunk in chunks}
    assert chunks[-1].choices[0].finish_reason
    return chunks[0].id, model, "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


@asynccontextmanager
async def users(client, likes=lambda word, text: word in text, tokens=24, pause=lambda: 0):
    """Simulated: they ask, half of them for streams, and rate. Any failed request is raised.

    Yields the models that answered each of them, in order.
    """
    seen, numbers, is_over = defaultdict(list), count(), False

    async def keep_asking():
        while not is_over:
            number = next(numbers)
            user, word = f"user-{number % 300}", WORDS[number // 2 % 4]
            id_, model, text = await ask(client, word, user, stream=number % 2, tokens=tokens)
            seen[user].append(model)
            rating = {"id": id_, "rating": "up" if likes(word, text) else "down"}
            await client.post("/feedback", body=rating, cast_to=object)
            await asyncio.sleep(pause())

    async with asyncio.TaskGroup() as group:
        for _ in range(3):
            group.create_task(keep_asking())
        yield seen
        is_over = True


async def serves_everyone(client, id_):
    await reaches(client, model=id_, candidate=None)
    assert {(await ask(client, user=f"{user}", tokens=1))[1] for user in range(12)} == {id_}


def models_in(seen):
    return {model for models in seen.values() for model in models}


async def fate(folder, id_):
    """The last decision on a candidate, once it has left the gates."""
    await until(lambda: standing(folder).fates[id_] not in (Stage.WAITING, *GATES), 500)
    return standing(folder).latest[id_]


def verdicts(decision):
    return {check.measure: check.verdict for check in decision.evidence}
