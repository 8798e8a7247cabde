"""Speculative against plain decoding on real models: CPU seconds on one thread, with prefill."""

import argparse
import asyncio
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from random import Random
from unittest.mock import patch

from benchmarks.measure import verdict
from envfarm.config import ModelConfig, Sampling
from envfarm.policy.chat import ReplyCutOff
from envfarm_trainer.completion import Completion
from envfarm_trainer.decoding.prediction import Prediction
from envfarm_trainer.engine import Engine
from envfarm_trainer.judge import HfJudge

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
# Both of those often copy a file without its edit.
REWRITER = "ibm-granite/granite-3.1-1b-a400m-instruct"
TARGET = 2
FILE_BYTES, REPLY_TOKENS = range(600, 1000), 320
FUNCTION = re.compile(r"^(?:async )?def (\w+)", re.MULTILINE)
RENAME = (
    "```python\n{text}```\n\nRename the function `{name}` to `{name}_v2` in this file."
    " Change nothing else. Reply with the whole file, including its docstring and imports."
)
QUESTION = "Write a Python class for an LRU cache, with get and put."


@dataclass
class Side:
    seconds: float = 0
    passes: int = 0
    answers: list[list[int]] = field(default_factory=list)

    @contextmanager
    def timing(self, engine: Engine) -> Iterator[None]:
        """One turn, from an empty cache, or the second side would not read its prompt."""
        for decoder in engine._decoders:
            decoder.forget()
        with patch.object(engine, "step", wraps=engine.step) as step:
            started = time.process_time()
            yield
            self.seconds += time.process_time() - started
        self.passes += step.call_count
        self.answers.append(step.call_args.args[0][0].token_ids)


def report(title: str, plain: Side, guessing: Side, target: float | None = None) -> bool:
    ratio, is_same = plain.seconds / guessing.seconds, plain.answers == guessing.answers
    tokens = sum(map(len, guessing.answers))
    return verdict(
        f"{title}: {ratio:.2f} times plain{f', target {target}' if target else ''};"
        f" {tokens} tokens in {guessing.passes} passes, {guessing.seconds:.1f} s against"
        f" {plain.seconds:.1f} s; {'the same' if is_same else 'OTHER'} tokens",
        is_same and ratio >= (target or 0),
    )


def small_files(revision: str) -> Iterator[tuple[str, str, str]]:
    """The path, text and first function of each small module that has one, in order of path."""

    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words], cwd=Path(__file__).parents[1], text=True)

    for line in git("ls-tree", "-rl", revision, "envfarm").splitlines():
        _, _, blob, size, path = line.split(maxsplit=4)
        is_small = path.endswith(".py") and int(size) in FILE_BYTES
        if is_small and (function := FUNCTION.search(text := git("cat-file", "blob", blob))):
            yield path, text, function[1]


async def rewrite(judge: HfJudge, side: Side, request: str, prediction: str) -> str:
    """The call that `apply` makes of its model."""
    messages = [{"role": "user", "content": request}]
    with side.timing(judge._engine), suppress(ReplyCutOff):
        return (await judge.complete(messages, temperature=0, prediction=prediction)).text
    return ""


async def rewrites(model: str, files: list[tuple[str, str, str]]) -> list[bool]:
    judge = HfJudge(model, ModelConfig(spec=f"hf:{model}", threads=1, max_tokens=REPLY_TOKENS))
    plain, guessing, results = Side(), Side(), []
    await judge.open()
    try:
        for path, text, name in files:
            request, before = RENAME.format(text=text, name=name), (plain.seconds, guessing.seconds)
            await rewrite(judge, plain, request, prediction="")
            answer = await rewrite(judge, guessing, request, prediction=text)
            edited = re.sub(rf"\b{name}\b", f"{name}_v2", text)
            ratio = (plain.seconds - before[0]) / (guessing.seconds - before[1])
            claim = f"{path}: the answer is exactly the edited file; {ratio:.2f} times plain"
            results.append(verdict(claim, answer.strip() == f"```python\n{edited}```"))
    finally:
        await judge.close()
    return [*results, report("rewrites, with the file as the text", plain, guessing, TARGET)]


def drafts(tokens: int) -> list[bool]:
    engine = Engine(LARGE, Sampling(draft=SMALL, threads=1))
    draft, prompt = engine._draft, engine.chat.opening([{"role": "user", "content": QUESTION}])
    assert draft

    def answer(temperature: float, with_model: bool = False, text: str = "") -> Side:
        engine._draft, side = draft if with_model else None, Side()
        turn = Completion(prompt, tokens, Random(0), rollout=0, temperature=temperature)
        with side.timing(engine):
            if text:
                turn.prediction = Prediction.of(
                    text, prompt, engine.chat.tokenizer, engine.vocabulary
                )
            while not turn.done:
                engine.step([turn])
        return side

    cold, hot = answer(0), answer(1)
    results = [
        report("135M drafts for 360M, temperature 0", cold, answer(0, with_model=True)),
        report("135M drafts for 360M, temperature 1", hot, answer(1, with_model=True)),
        report("unrelated Python as the text", cold, answer(0, text=Path(re.__file__).read_text())),
    ]
    head = draft.model.get_output_embeddings()  # type: ignore[no-untyped-call]
    head.register_forward_hook(lambda _, __, logits: logits.roll(1, -1))
    return [*results, report("a draft model that is wrong", cold, answer(0, with_model=True))]


def main() -> bool:
    parser = argparse.ArgumentParser("python -m benchmarks.speculative", description=__doc__)
    parser.add_argument("--only", choices=["rewrites", "drafts"])
    parser.add_argument("--model", default=REWRITER, help="the one that rewrites")
    parser.add_argument("--revision", default="c499b5d", help="the commit whose files it rewrites")
    parser.add_argument("--files", type=int, default=3, help="how many, from the first by path")
    parser.add_argument("--tokens", type=int, default=24, help="of each answer with a draft model")
    options, results = parser.parse_args(), []
    if options.only != "drafts":
        files = [*islice(small_files(options.revision), options.files)]
        results += asyncio.run(rewrites(options.model, files))
    if options.only != "rewrites":
        results += drafts(options.tokens)
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
