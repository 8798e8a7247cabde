"""`envfarm midtrain`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from envfarm.cli.options import Assignments
from envfarm.cli.output import AsJson, Fields, reporting
from envfarm.cli.text import printable
from envfarm.cli.torchrun import leave_to_the_first_process
from envfarm.errors import InputError

if TYPE_CHECKING:
    from envfarm.config import Midtrain
    from envfarm.formats.config_file import Override


def midtrain(
    config: Annotated[Path | None, typer.Argument(metavar="[CONFIG.toml]")] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH", help="JSONL, code, a folder or file.py:function. May be repeated."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME_OR_DIR", help="Start from this, not from a new MoE.")
    ] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Train for N steps.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder for the model, not the cache.")
    ] = None,
    as_json: AsJson = False,
    assignments: Assignments = None,
) -> None:
    """Train a model on code and transcripts. With no config and no --data, train the demo's."""
    leave_to_the_first_process()
    from envfarm.formats.config_file import overrides_from

    flags = {
        "--data": ("midtrain.data", data or None),
        "--model": ("midtrain.model", model),
        "--steps": ("midtrain.steps", steps),
    }
    with reporting(as_json) as fields:
        settings = _settings(config, overrides_from(flags, assignments or []))
        raise typer.Exit(_midtrain(settings, out, fields))


def _settings(config: Path | None, overrides: list["Override"]) -> "Midtrain":
    from envfarm.config import MidtrainFile
    from envfarm.formats.config_file import load_config
    from envfarm.paths import bundled

    if stray := [
        override.key for override in overrides if override.key.split(".")[0] != "midtrain"
    ]:
        raise InputError(f"--set: {stray[0]}: only keys under `midtrain.` apply here")
    if config is None and all(override.key != "midtrain.data" for override in overrides):
        config = bundled("tasks") / "demo.toml"
    return load_config(MidtrainFile, config, overrides).midtrain


def _midtrain(settings: "Midtrain", out: Path | None, fields: Fields) -> int:
    from envfarm.cli.display import Display
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.controller.midtraining import MidtrainingJob
    from envfarm.controller.progress import Progress

    if out:
        _check_free(out)
    progress = Progress()

    async def train() -> None:
        job = MidtrainingJob(settings)
        if out:
            await job.into(out.absolute(), progress)
        model = out or await job.cached(progress)
        fields["model"] = str(model.absolute())
        print(printable(str(model)))

    with Display(progress):
        return run_until_signal(train())


def _check_free(out: Path) -> None:
    if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: already exists; choose another --out")
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise InputError(f"{out}: {error.filename} is not a folder") from None
    except OSError as error:
        raise InputError(f"{out}: {error.strerror}") from None
