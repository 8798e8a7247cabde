"""`envfarm weights`."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from envfarm.cli.output import AsJson, reporting
from envfarm.cli.text import amount, printable
from envfarm.errors import InputError

app = typer.Typer(rich_markup_mode=None)

_Old = Annotated[
    Path, typer.Argument(metavar="OLD", help="A safetensors file or a checkpoint folder.")
]


@app.callback(invoke_without_command=True)
def _weights(context: typer.Context) -> None:
    """Make and apply deltas between checkpoints."""
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command()
def diff(
    old: _Old,
    new: Annotated[Path, typer.Argument(metavar="NEW", help="A later version of it.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DELTA", help="A new file.")],
    as_json: AsJson = False,
) -> None:
    """Write a lossless delta that turns OLD into NEW."""
    with reporting(as_json) as fields:
        whole, size = _run("diff", old, new, out), out.stat().st_size
        fields |= {"out": str(out.absolute()), "bytes": size, "new_bytes": whole}
        print(printable(f"{out}: {amount(size)}, which is {size / whole:.2%} of {amount(whole)}"))


@app.command()
def apply(
    old: _Old,
    delta: Annotated[Path, typer.Argument(metavar="DELTA", help="What `diff` made from OLD.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="NEW", help="A new file or folder.")],
    as_json: AsJson = False,
) -> None:
    """Rebuild NEW, byte for byte, from OLD and a delta."""
    with reporting(as_json) as fields:
        size = _run("apply", old, delta, out)
        fields |= {"out": str(out.absolute()), "bytes": size}
        print(printable(f"{out}: {amount(size)}"))


def _run(verb: str, *arguments: object) -> Any:
    from envfarm import plugins

    try:
        command = plugins.load("weights", "verb", verb)
    except InputError as error:
        raise InputError(f"{error}; install envfarm with its `train` extra") from None
    # As after Ctrl-C, what is half written is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    return command(*arguments)
