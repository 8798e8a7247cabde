"""Replays a repository's commits as sketches, or with no repository, times hostile input."""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median
from subprocess import CalledProcessError

from benchmarks.apply import hostile
from benchmarks.apply.edits import Edit, read_edits
from benchmarks.apply.sketches import Sketch, Style, write_sketch
from benchmarks.measure import verdict
from envfarm.harness.apply.merge import create, merge
from envfarm.harness.apply.refusals import Refusal

HEADLINE = "1 to 3 lines of context"
STYLES = {
    HEADLINE: Style(),
    "2 or 3 lines, as the tool asks": Style(context=(2, 3)),
    "3 to 10 lines": Style(context=(3, 10)),
    "1 to 3, under their headings": Style(headings=True),
    "1 to 3, no outer markers": Style(outer_markers=False),
    "1 to 3, blank lines counting": Style(counts_blanks=True),
    "1 to 3, on one side only": Style(one_sided=True),
    "no context": Style(context=(0, 0)),
}
OUTCOMES = ("right", "refused", "wrong")


def applied(edit: Edit, sketch: Sketch) -> bytes | None:
    try:
        if edit.before:
            return merge(edit.path, edit.before, sketch.text).data
        return create(edit.path, sketch.text)
    except Refusal:
        return None


def matched_exactly(edit: Edit, sketch: Sketch) -> bytes | None:
    """Each part's old text must occur once, as for `edit_file`. Line ends are forgiven."""
    text = edit.before.replace(b"\r\n", b"\n")
    for old, new in sketch.replacements:
        if (at := text.find(old.encode())) < 0 or text.find(old.encode(), at + 1) >= 0:
            return None
        text = text.replace(old.encode(), new.encode(), 1)
    return text.replace(b"\n", b"\r\n") if b"\r\n" in edit.before else text


def outcome(edit: Edit, result: bytes | None) -> str:
    return "refused" if result is None else "right" if result == edit.after else "wrong"


def replay(edits: list[Edit], name: str, seed: int) -> Counter[str]:
    ours: Counter[str] = Counter()
    exact: Counter[str] = Counter()
    spacing, seconds = 0, []
    for edit in edits:
        sketch, started = write_sketch(edit, STYLES[name], seed), time.process_time()
        result = applied(edit, sketch)
        seconds.append(time.process_time() - started)
        ours[outcome(edit, result)] += 1
        exact[outcome(edit, matched_exactly(edit, sketch))] += 1
        spacing += (
            result not in (None, edit.after) and (result or b"").split() == edit.after.split()
        )
    shares = [
        " ".join(f"{count[o] / len(edits):7.1%}" for o in OUTCOMES) for count in (ours, exact)
    ]
    times = f"{median(seconds) * 1000:.1f}, {max(seconds) * 1000:.0f}"
    print(f"{name:32}{shares[0]} {spacing / len(edits):8.1%}  {shares[1]}  {times}", flush=True)
    return ours


def main() -> bool:
    parser = argparse.ArgumentParser("python -m benchmarks.apply", description=__doc__)
    parser.add_argument("repository", nargs="?", type=Path, help="a git repository")
    parser.add_argument("--revision", default="HEAD", help="the newest commit to use")
    parser.add_argument("--commits", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="only the style that has a target")
    options = parser.parse_args()
    if options.repository is None:
        return hostile.main()
    try:
        edits, left_out = read_edits(options.repository, options.revision, options.commits)
    except CalledProcessError as error:
        parser.error(error.stderr.decode(errors="replace").strip())
    if not edits:
        parser.error(f"no commit of {options.repository} modifies a text file")
    commits = len({edit.commit for edit in edits})
    print(
        f"{len(edits)} edits in {commits} commits, {edits[-1].commit:.12} to {edits[0].commit:.12}"
    )
    print(
        "Left out:", "; ".join(f"{count} {what}" for what, count in left_out.items()) or "nothing"
    )
    heads = " ".join(f"{name:>7}" for name in OUTCOMES)
    print(f"{'':32}{'apply':34}{'exact matching':25}CPU ms")
    print(f"{'':32}{heads} (spaces)  {heads}  median, most")
    names = [HEADLINE] if options.quick else STYLES
    counts = {name: replay(edits, name, options.seed) for name in names}[HEADLINE]
    right, wrong = (counts[name] / len(edits) for name in ("right", "wrong"))
    return all(
        [
            verdict(f"{commits} commits, of at least 200", commits >= 200),
            verdict(f"{HEADLINE}: {right:.2%} right, of at least 90%", right >= 0.9),
            verdict(f"{HEADLINE}: {wrong:.2%} wrong, of under 1%", wrong < 0.01),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
