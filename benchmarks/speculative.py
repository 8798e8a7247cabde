"""Speculative against plain decoding on SmolLM2, in CPU seconds on one thread, with prefill."""

import argparse
import asyncio
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

from benchmarks.apply.edits import Edit, read_edits
from benchmarks.apply.sketches import Style, write_sketch
from benchmarks.measure import verdict
from envfarm.config import ModelConfig, Sampling
from envfarm.harness.apply.assisted import merge_with
from envfarm.harness.apply.refusals import Refusal
from envfarm_trainer import guided
from envfarm_trainer.completion import Completion
from envfarm_trainer.decoding.prediction import Prediction
from envfarm_trainer.engine import Engine
from envfarm_trainer.judge import HfJudge

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
TARGET = 2
FILE_BYTES = range(400, 1000)
# A reply is cut off this far past the length of the right one, as a small model often loops.
SPARE_TOKENS = 16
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


def steered_to(script: list[int]) -> Any:
    """Every pass and draw is made, and then the token is replaced by the script's."""
    draw = guided._draw
    return patch.object(
        guided, "_draw", lambda row, turn: (draw(row, turn), script[len(turn.token_ids)])[1]
    )


def kind_of(answer: str, edit: Edit) -> str:
    """Forgives white space, a fence, the prompt's tags and whatever follows the file's."""
    text = re.sub(r"<file-\w+>|</file-.*|```\w*|<\|im_end\|>", "", answer, flags=re.DOTALL)
    kinds = {"the edited file": edit.after, "a pure copy": edit.before}
    matches = (kind for kind, data in kinds.items() if data.decode().split() == text.split())
    return next(matches, "neither")


async def rewrite(judge: HfJudge, edits: list[Edit], is_steered: bool) -> bool:
    engine, plain, guessing = judge._engine, Side(), Side()
    kinds, applied = Counter[str](), 0
    for edit in edits:
        sketch, before = write_sketch(edit, Style(), seed=0).text, (plain.seconds, guessing.seconds)
        script = [*engine.chat.tokenizer.encode(edit.after.decode()), engine.chat.end_of_turn]
        engine._max_tokens = judge._max_tokens = len(script) + SPARE_TOKENS
        for side in (plain, guessing):
            with (
                patch.object(Prediction, "of", return_value=None)
                if side is plain
                else nullcontext(),
                steered_to(script) if is_steered else nullcontext(),
                side.timing(engine),
                suppress(Refusal),
            ):
                merged = await merge_with(judge, edit.path, edit.before, sketch)
                applied += side is guessing and merged.data == edit.after
        kinds[kind := kind_of(engine.chat.decode(guessing.answers[-1]), edit)] += 1
        ratio = (plain.seconds - before[0]) / (guessing.seconds - before[1])
        print(f"     {edit.path}: {len(plain.answers[-1])} tokens, {kind}, {ratio:.2f}", flush=True)
    print(f"     {dict(kinds)}; apply made the commit's edit in {applied} of {len(edits)}")
    title = "steered to the commits' files" if is_steered else "the model's own answers"
    return report(f"apply, {title}", plain, guessing, TARGET)


async def rewrites(model: str, edits: list[Edit]) -> list[bool]:
    judge = HfJudge(model, ModelConfig(spec=f"hf:{model}", threads=1))
    await judge.open()
    try:
        return [await rewrite(judge, edits, is_steered) for is_steered in (False, True)]
    finally:
        await judge.close()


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
    parser.add_argument("--only", choices=["apply", "drafts"])
    parser.add_argument("--model", default=SMALL, help="the apply model")
    parser.add_argument("--repository", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--revision", default="c499b5d", help="the newest commit to use")
    parser.add_argument("--edits", type=int, default=3, help="the newest, of small Python files")
    parser.add_argument("--tokens", type=int, default=40, help="of each answer with a draft model")
    options, results = parser.parse_args(), []
    if options.only != "drafts":
        edits = [
            edit
            for edit in read_edits(options.repository, options.revision, commits=150)[0]
            if edit.path.endswith(".py") and {len(edit.before), len(edit.after)} <= {*FILE_BYTES}
        ]
        results += asyncio.run(rewrites(options.model, edits[: options.edits]))
    if options.only != "apply":
        results += drafts(options.tokens)
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
