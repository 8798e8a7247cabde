"""The merge that needs no model: a pure function of the file and the sketch."""

from collections.abc import Sequence

from envfarm.harness.apply.candidates import Candidate, candidates
from envfarm.harness.apply.changes import Merged, carry_out
from envfarm.harness.apply.choosing import choose
from envfarm.harness.apply.ends import addition, check_ends, unheld
from envfarm.harness.apply.placement import HEAD, TAIL
from envfarm.harness.apply.refusals import Budget, Refusal, cite
from envfarm.harness.apply.sketch import Hunk, find_markers, parse, read_sketch
from envfarm.harness.apply.source import Source, split_lines


def merge(path: str, data: bytes, sketch: str) -> Merged:
    """Raises `Refusal`, which is `Unsure` if an apply model could help."""
    source, budget = Source(data), Budget()
    hunks = parse(sketch, source, path)
    placements = choose(source, [_options(source, hunk, budget) for hunk in hunks], budget)
    for placement in placements:
        check_ends(source, placement, budget)
    return carry_out(path, source, placements)


def create(path: str, sketch: str) -> bytes:
    """The content of a file that is missing or empty."""
    lines = read_sketch(sketch, path)
    if markers := find_markers(lines, Source(b""), path):
        raise Refusal(
            f"the file is missing or empty, so {cite(lines[markers[0]])} stands for nothing. Check"
            " the path, or use write_file."
        )
    is_fenced = lines != split_lines(sketch)
    return ("".join(f"{line}\n" for line in lines) if is_fenced else sketch).encode()


def _options(source: Source, hunk: Hunk, budget: Budget) -> Sequence[Candidate]:
    if placement := addition(source, hunk, budget):
        return [Candidate(0, placement)]
    found = candidates(source, hunk, budget)
    if all(one.start == one.end for _, one in found):
        raise unheld(source, hunk, HEAD if hunk.marked != (False, True) else TAIL)
    return found
