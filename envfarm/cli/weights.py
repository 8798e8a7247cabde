"""`envfarm weights`."""

import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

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
    """Make and apply deltas between checkpoints, and quantize one."""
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


@app.command()
def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model's folder or hub name.")],
    form: Annotated[
        Literal["fp8", "nvfp4"],
        typer.Option("--format", case_sensitive=False, help="8 or 4 bits a weight."),
    ],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="A new folder.")],
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Text to measure KL on, in place of the bundled sample."),
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Typical text, with which nvfp4 quantizes activations."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write MODEL in the compressed-tensors format, and report its size and KL."""
    with reporting(as_json) as fields:
        report = _run("quantize", model, form, out, text, calibration)
        fields |= {"out": str(out.absolute()), **report}
        print(printable(f"{out}: {report['scheme']}"), *_describe(report), sep="\n")


def _describe(report: dict[str, Any]) -> Iterator[str]:
    before, after = report["original_bytes"], report["bytes"]
    yield f"Size: {amount(before)} before, {amount(after)} after, which is {after / before:.1%}"
    rounded = "activations not quantized"
    if report["activations_quantized"]:
        rounded = f"activations quantized too; {report['kl_weights_only']:.3g} with weights only"
    yield f"KL(original || quantized): {report['kl']:.3g} nats a token ({rounded})"
    yield f"Same likeliest token: {report['top1_agreement']:.1%} of {report['tokens']} tokens"
    if skipped := report["skipped"]:
        yield f"Skipped, for a width that 16 does not divide: {len(skipped)}, such as {skipped[0]}"


def _run(verb: str, *arguments: object) -> Any:
    from envfarm import plugins

    try:
        command = plugins.load("weights", "verb", verb)
    except InputError as error:
        raise InputError(f"{error}; install envfarm with its `train` extra") from None
    # As after Ctrl-C, what is half written is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    return command(*arguments)
