"""`envfarm clean`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from envfarm.cli.output import AsJson, Fields, reporting
from envfarm.cli.text import amount, counted, printable
from envfarm.errors import FarmError
from envfarm.paths import home

if TYPE_CHECKING:
    from envfarm.cache.cleaning import Outcome


def clean(
    everything: Annotated[
        bool, typer.Option("--all", help="Also remove images, kernels and models.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would go, and remove nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Free disk space. What a run is using stays."""
    from envfarm.cache import cleaning
    from envfarm.cli.interrupts import run_until_signal

    async def work(fields: Fields) -> None:
        outcomes = await cleaning.clean(everything=everything, dry_run=dry_run)
        fields |= _fields(outcomes, dry_run)
        print(*map(printable, _report(outcomes, dry_run)), sep="\n")
        if any(outcome.fate is cleaning.Fate.STUCK for outcome in outcomes):
            raise FarmError(f"cannot remove some files in {home()}; check who owns them")

    with reporting(as_json) as fields:
        raise typer.Exit(run_until_signal(work(fields)))


def _fields(outcomes: list["Outcome"], dry_run: bool) -> Fields:
    sizes = defaultdict(list)
    for outcome in outcomes:
        sizes[outcome.fate.name.lower(), outcome.kind or "leftovers"].append(outcome.bytes)
    entries: list[Fields] = [
        {"fate": fate, "kind": kind, "folders": len(each), "bytes": sum(each)}
        for (fate, kind), each in sorted(sizes.items())
    ]
    freed = sum(entry["bytes"] for entry in entries if entry["fate"] == "freed")
    return {"cache": str(home()), "dry_run": dry_run, "freed_bytes": freed, "entries": entries}


def _report(outcomes: list["Outcome"], dry_run: bool) -> Iterator[str]:
    from envfarm.cache.cleaning import Fate

    freed, kept = ("would free", "would keep") if dry_run else ("freed", "kept")
    wording = {
        Fate.FREED: (freed, ""),
        Fate.IN_USE: (kept, ", in use by a run"),
        Fate.COSTLY: (kept, ", slow to make again (see --all)"),
        Fate.STUCK: (kept, ", could not be removed"),
    }
    for fate, (verb, reason) in wording.items():
        sizes = defaultdict(list)
        for outcome in (outcome for outcome in outcomes if outcome.fate is fate):
            sizes[outcome.kind or "left by dead processes"].append(outcome.bytes)
        for kind, each in sorted(sizes.items()):
            folders = counted(len(each), "folder")
            yield f"{verb:<{len(freed)}} {amount(sum(each)):>10}  {kind}: {folders}{reason}"
    total = sum(outcome.bytes for outcome in outcomes if outcome.fate is Fate.FREED)
    yield f"{freed} {amount(total)} in {home()}"
