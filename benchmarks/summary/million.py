"""One rollout of a million tokens through a small window, in one VM."""

import asyncio
import gc
import time
from collections.abc import Awaitable, Sequence
from pathlib import Path
from statistics import median

import psutil
import torch

from benchmarks.measure import ENVFARM, measure, verdict
from benchmarks.summary import logs
from benchmarks.summary.transcripts import SUMMARY_REQUEST
from envfarm.config import RunConfig, Sampling
from envfarm.controller.plan import begin_plan
from envfarm.controller.progress import Progress
from envfarm.controller.run import execute
from envfarm.episode import Segment
from envfarm.policy.protocol import Call, Conversation, ModelConversation, Prompt, Reply
from envfarm.runs.rows import read_episodes
from envfarm.runs.writer import RunWriter
from envfarm_trainer import models
from envfarm_trainer.policy import HfPolicy

TOKENS = 1_000_000
WINDOW = 512
MOST_GROWTH = 1.2
_CONTEXTS_BETWEEN_LOOKS = 100


class Watched(HfPolicy):
    """Notes what its one rollout costs as it goes, and ends it after `TOKENS`."""

    def __init__(self, argument: str, sampling: Sampling) -> None:
        super().__init__(argument, sampling)
        self.cpu_seconds: list[float] = []
        """Of the whole controller, from each turn's start to the next one's."""
        self.baseline_seconds: list[float] = []
        """Of one plain forward pass after each context, as the host's speed wanders."""
        self.plain_model = models.load_model(self.model, models.prepare("cpu", threads=1))
        self.tensor_mib: list[float] = []
        self.resident_mib: list[float] = []
        self.lengths: list[int] = []

    def converse(self, prompt: Prompt) -> Conversation:
        conversation = super().converse(prompt)
        assert isinstance(conversation, ModelConversation)
        return _Watch(conversation, self)


class _Watch:
    def __init__(self, conversation: ModelConversation, notes: Watched) -> None:
        self._conversation = conversation
        self._notes = notes
        self._tokens = 0
        self._clock = time.process_time()
        self.restart, self.close = conversation.restart, conversation.close

    async def reply(self, results: Sequence[str]) -> Reply:
        if self._tokens >= TOKENS:
            return Reply(calls=[Call("submit")])
        return await self._timed(self._conversation.reply(results))

    async def summarise(self) -> Reply:
        reply, notes = await self._timed(self._conversation.summarise()), self._notes
        notes.lengths.append(len(self.segments()[-1].token_ids))
        self._tokens += notes.lengths[-1]
        notes.baseline_seconds.append(_plain_pass_seconds(notes.plain_model))
        if len(notes.lengths) % _CONTEXTS_BETWEEN_LOOKS == 0:
            notes.tensor_mib.append(_tensor_mib())
            notes.resident_mib.append(psutil.Process().memory_info().rss / 2**20)
        self._clock = time.process_time()
        return reply

    def segments(self) -> list[Segment]:
        return self._conversation.segments()

    async def _timed(self, turn: Awaitable[Reply]) -> Reply:
        reply = await turn
        self._notes.cpu_seconds.append(time.process_time() - self._clock)
        self._clock = time.process_time()
        return reply


@torch.inference_mode()
def _plain_pass_seconds(model: torch.nn.Module) -> float:
    started = time.process_time()
    model(torch.arange(128)[None], use_cache=False)
    return time.process_time() - started


def _tensor_mib() -> float:
    """All that torch holds: the KV cache, and the weights of the sampler and the baseline."""
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}
    return sum(storage.nbytes() for storage in storages.values()) / 2**20


def run(scratch: Path, backend: str) -> bool:
    settings = (f"sequence_tokens={WINDOW}", "batch_size=4", "learning_rate=1e-2", "threads=1")
    data = ("--data", f"{logs.__file__}:transcripts", "--steps", 300, "--out", scratch / "model")
    measure([*ENVFARM, "midtrain", *data, *(f"--set=midtrain.{each}" for each in settings)])
    config = RunConfig.model_validate(
        {
            "tasks": f"{logs.__file__}:tasks",
            "policy": f"{__name__}:Watched:{scratch / 'model'}",
            "farm": {"backend": backend},
            "limits": {
                "tokens": WINDOW,
                "turns": TOKENS,
                "summaries": TOKENS,
                "summary_tokens": 16,
            },
            "harness": {"summary_prompt": SUMMARY_REQUEST},
            "sampling": {"turn_tokens": 16, "threads": 1},
        }
    )
    plan, intake = begin_plan(config)
    asyncio.run(execute(plan, intake, RunWriter(scratch / "run", config), Progress()))
    assert isinstance(plan.start, Watched)
    return _report(plan.start, scratch / "run")


def _report(notes: Watched, run: Path) -> bool:
    [row] = read_episodes(run)
    tokens = sum(notes.lengths)
    print(f"     {row.turns} turns, {row.sampled_tokens} sampled tokens, seconds: {row.seconds}")
    early, late = (1000 * median(part) for part in _first_and_last_tenth(notes.cpu_seconds))
    first, last = (1000 * median(part) for part in _first_and_last_tenth(notes.baseline_seconds))
    print(f"     CPU ms a turn: {early:.1f} -> {late:.1f}; a plain pass: {first:.1f} -> {last:.1f}")
    early, late = early / first, late / last
    small, large = map(max, _first_and_last_tenth(notes.tensor_mib))
    print(f"     resident: {notes.resident_mib[0]:.0f} -> {notes.resident_mib[-1]:.0f} MiB")
    verdicts = [
        verdict(
            f"{tokens} tokens in {len(notes.lengths)} segments of at most {max(notes.lengths)}",
            tokens >= TOKENS and max(notes.lengths) <= WINDOW and row.reward is not None,
        ),
        verdict(f"plain passes a turn: {early:.2f} -> {late:.2f}", late <= MOST_GROWTH * early),
        verdict(f"tensors: {small:.2f} -> {large:.2f} MiB", large <= MOST_GROWTH * small),
    ]
    return all(verdicts)


def _first_and_last_tenth(values: list[float]) -> tuple[list[float], list[float]]:
    tenth = max(len(values) // 10, 1)
    return values[:tenth], values[-tenth:]
