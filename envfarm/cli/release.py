"""`envfarm release`."""

import sys
from glob import glob
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envfarm.cli.output import AsJson, reporting
from envfarm.cli.text import printable
from envfarm.errors import InputError

if TYPE_CHECKING:
    from envfarm.runs.releases import Check, Standing

app = typer.Typer(rich_markup_mode=None)

_Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The server's release.dir.")]
_CANDIDATES_SHOWN = 10


@app.callback(invoke_without_command=True)
def _release(context: typer.Context) -> None:
    """Put checkpoints through a server's gates."""
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command()
def submit(
    folder: _Folder,
    checkpoint: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="A model's folder.")],
    name: Annotated[str | None, typer.Option(help="By default, the folder's.")] = None,
    as_json: AsJson = False,
) -> None:
    """Copy a checkpoint in as the next candidate, and print its id."""
    from envfarm.runs.handover import hand_over

    with reporting(as_json) as fields:
        name = name or checkpoint.absolute().name
        kinds = {Path(file).suffix for file in glob("*", root_dir=checkpoint)}
        if kinds and not kinds & {".safetensors", ".bin"}:
            raise InputError(f"{checkpoint}: not a model folder, as it has no weights")
        fields["candidate"] = hand_over(folder, checkpoint, name, may_link=False)
        print(fields["candidate"])
        _note_if_unserved(folder)


@app.command()
def status(folder: _Folder, as_json: AsJson = False) -> None:
    """Show the current model, and the decisions with their evidence."""
    with reporting(as_json) as fields:
        found = _standing(folder)
        decisions = [decision.model_dump(exclude={"format"}) for decision in found.decisions]
        fields |= {"current": found.current, "candidates": found.fates, "decisions": decisions}
        if len(found.fates) > _CANDIDATES_SHOWN:
            print(f"The last {_CANDIDATES_SHOWN} of {len(found.fates)} candidates; --json has all.")
        for id_ in [*found.fates][-_CANDIDATES_SHOWN:]:
            print(printable(f"{id_}: {found.fates[id_]}"))
            for each in (each for each in found.decisions if each.candidate == id_):
                print(printable(f"  {each.time}  {each.stage}: {each.reason}"))
                for check in each.evidence:
                    print(printable(f"      {_describe(check)}"))
        print(printable(f"Current: {found.current}"))
        if not found.is_settled:
            _note_if_unserved(folder)


@app.command()
def rollback(
    folder: _Folder,
    candidate: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Needed if there is more than one.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Undo the last promotion, or withdraw a candidate from the gates."""
    from envfarm.inputs import naming
    from envfarm.release.line import withdrawal
    from envfarm.runs.releases import deciding

    with reporting(as_json) as fields:
        _standing(folder)
        with naming(folder), deciding(folder) as (found, decisions):
            decision = withdrawal(found, candidate)
            current = [id_ for id_ in found.promoted if id_ != decision.candidate][-1]
            if (model := found.checkpoint(current)) and not model.is_dir():
                raise InputError(f"the files of {current} are gone, so submit it again instead")
            decisions.append(decision)
        fields |= {"rolled_back": decision.candidate, "current": current}
        print(printable(f"Rolled back {decision.candidate}. Current: {current}"))


def _standing(folder: Path) -> "Standing":
    from envfarm.runs.releases import DECISIONS, standing

    if not (folder / DECISIONS).exists():
        raise InputError(f"{folder}: not a release folder, as it has no {DECISIONS}")
    return standing(folder)


def _note_if_unserved(folder: Path) -> None:
    """Or a typo in DIR would look like success."""
    from envfarm.runs.rows import LOCK

    if not (folder / LOCK).exists():
        note = f"No server is using {folder.absolute()}, so candidates wait for one."
        print(printable(note), file=sys.stderr)


def _describe(check: "Check") -> str:
    high = "any" if check.high is None else f"{check.high:.3g}"
    unit, kind = (" s", "ratio") if check.measure.startswith("time") else ("", "difference")
    return (
        f"{check.verdict}  {check.measure}: {check.candidate:.3g}{unit} (n={check.samples}) against"
        f" {check.current:.3g}{unit} (n={check.current_samples}); {kind} {check.low:.3g} to {high}"
        f" at {check.confidence:.1%}{f', limit {check.limit:g}' * (check.verdict != 'noted')}"
    )
