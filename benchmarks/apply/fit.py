"""Fits the weights in `envfarm/harness/apply/scoring.py` to the commits of some repositories."""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.apply.edits import Edit, read_edits
from benchmarks.apply.sketches import Style, write_sketch
from envfarm.harness.apply.candidates import candidates
from envfarm.harness.apply.placement import Placement
from envfarm.harness.apply.refusals import Budget, Refusal
from envfarm.harness.apply.scoring import Evidence, weigh
from envfarm.harness.apply.sketch import parse
from envfarm.harness.apply.source import Source

# Each style is made of every nth edit. The mix is the prior on how sketches are written.
MIX = {
    Style(): 1,
    Style(outer_markers=False): 5,
    Style(one_sided=True): 11,
    Style(context=(3, 10)): 13,
    Style(counts_blanks=True): 23,
    Style(context=(0, 0)): 29,
}
SEED = 1
MOST_HUNKS, MOST_RIVALS = 4, 16
DECAY = 0.25

Choice = list[tuple[Evidence, bool]]
"""A hunk's candidates, each with whether it gives what the commit did."""


def choices(edit: Edit, style: Style) -> Iterator[Choice]:
    sketch, source = write_sketch(edit, style, SEED), Source(edit.before)
    hunks, stretches = parse(sketch.text, source, edit.path), sketch.stretches
    if len(hunks) != len(stretches):
        return
    floors = [0, *(stretch.stop for stretch in stretches)]
    ceilings = [*(stretch.start for stretch in stretches[1:]), len(source)]
    for hunk, meant, floor, ceiling in zip(
        hunks[:MOST_HUNKS], stretches, floors, ceilings, strict=False
    ):
        found = (one.placement for one in candidates(source, hunk, Budget()))
        rivals = [one for one in found if floor <= one.start and one.end <= ceiling][:MOST_RIVALS]
        rights = [is_right(source, one, meant) for one in rivals]
        if any(rights) and not all(rights):
            yield list(zip((weigh(source, one, Budget()) for one in rivals), rights, strict=True))


def is_right(source: Source, one: Placement, meant: range) -> bool:
    low, high = min(one.start, meant.start), max(one.end, meant.stop)
    ours, theirs = (
        [*filter(None, source.keys[low:start] + one.hunk.keys + source.keys[end:high])]
        for start, end in ((one.start, one.end), (meant.start, meant.stop))
    )
    return ours == theirs


def gather(edits: list[Edit]) -> list[Choice]:
    found: list[Choice] = []
    for style, step in MIX.items():
        for edit in edits[::step]:
            with suppress(Refusal):
                found += choices(edit, style)
    return found


def fit(found: Iterable[Choice]) -> Evidence:
    """A logistic regression: the weights under which a softmax picks a right candidate most."""
    tables = [torch.tensor([[*row, right, 1] for row, right in one]).double() for one in found]
    table = torch.nn.utils.rnn.pad_sequence(tables, batch_first=True)
    evidence, (right, present) = table[..., :-2], table[..., -2:].log().unbind(-1)
    weights = torch.zeros(len(Evidence._fields), dtype=torch.double, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        scores = evidence @ weights
        surprise = (scores + present).logsumexp(1) - (scores + right).logsumexp(1)
        total = surprise.sum() + DECAY * weights.square().sum()
        (weights.grad,) = torch.autograd.grad(total, weights)
        return total.detach()

    optimizer.step(loss)  # type: ignore[no-untyped-call]
    return Evidence(*(round(weight, 1) for weight in weights.tolist()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.apply.fit", description=__doc__)
    parser.add_argument("repositories", nargs="+", type=Path)
    paths = parser.parse_args().repositories
    print(fit(gather([edit for path in paths for edit in read_edits(path, "HEAD", 500)[0]])))
