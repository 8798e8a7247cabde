"""Compares the sides' episodes per second and their log-probs, on three workloads."""

import argparse
import inspect
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.measure import verdict
from benchmarks.sampler import sides, workload
from benchmarks.sampler.timing import Case, Result, run
from benchmarks.sampler.workload import AGENT, DEMO
from envfarm.config import NewModel
from envfarm.policy.learning import Corpus
from envfarm_trainer import models, scratch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-4


def compare(case: Case, options: argparse.Namespace) -> bool:
    shape = replace(case.shape, groups=options.groups or case.shape.groups)
    rollouts = workload.rollouts(shape, models.load_tokenizer(case.model).encode)
    turns = [turn for rollout in rollouts for turn in rollout]
    said, heard = sum(turn.length for turn in turns), sum(len(turn.heard) for turn in turns)
    print(
        f"{case.title}: {len(rollouts)} rollouts, {len(turns)} turns,"
        f" {heard} tokens heard and {said} sampled",
        flush=True,
    )
    ours = run(sides.sampler, case, rollouts, options.cpu_time)
    baseline = run(sides.generate, case, ours.rollouts, options.cpu_time)
    if options.manager:
        run(sides.manager, case, ours.rollouts, options.cpu_time)
    ratio = baseline.seconds / ours.seconds
    gap = (logprobs(ours) - logprobs(baseline)).abs().max().item()
    fast = verdict(f"{ratio:.1f} times generate, target {case.target}", ratio >= case.target)
    return verdict(f"log-probs differ by at most {gap:.1e}", gap <= TOLERANCE) and fast


def logprobs(result: Result) -> torch.Tensor:
    return torch.tensor([p for each in result.rollouts for turn in each for p in turn.logprobs])


def save_tiny_moe(folder: Path) -> None:
    """The demo's shape, untrained, with room for an agent's context."""
    shape = NewModel(vocab_size=704)
    tokenizer = scratch.new_tokenizer(shape, Corpus([inspect.getsource(argparse)], []))
    torch.manual_seed(0)
    models.save(scratch.new_model(shape, tokenizer, context=4096), tokenizer, folder)


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sampler")
    parser.add_argument("--only", choices=["smol", "tiny", "demo"])
    parser.add_argument("--groups", type=int, help="in place of each workload's own number")
    parser.add_argument("--cpu-time", action="store_true", help="on one thread, for a busy machine")
    parser.add_argument("--manager", action="store_true", help="add transformers' own batching")
    options = parser.parse_args()
    models.prepare("cpu", threads=None)
    with tempfile.TemporaryDirectory() as tiny:
        save_tiny_moe(Path(tiny))
        threads = 1 if options.cpu_time else None
        cases = {
            "smol": Case("SmolLM2-135M, agent", SMOL, AGENT, 3, threads, repeats=1),
            "tiny": Case("Tiny MoE, agent", tiny, replace(AGENT, groups=8), 3, 1, repeats=2),
            "demo": Case("Tiny MoE, demo", tiny, DEMO, 1, 1, repeats=5),
        }
        chosen = [case for name, case in cases.items() if options.only in (None, name)]
        verdicts = [compare(case, options) for case in chosen]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
