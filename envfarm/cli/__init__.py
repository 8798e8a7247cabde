"""The `envfarm` command. A verb imports its machinery when it runs, so `--help` is quick."""

import io
import sys
from typing import Annotated

import typer

from envfarm.cli import (
    clean,
    doctor,
    export,
    image,
    learn,
    midtrain,
    regrade,
    release,
    run,
    schema,
    serve,
    shell,
    task,
    view,
    weights,
)
from envfarm.cli.text import printable
from envfarm.errors import EnvfarmError, InputError

_app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
_app.command()(run.run)
_app.command()(view.view)
_app.command()(serve.serve)
_app.command()(learn.learn)
_app.add_typer(release.app, name="release")
_app.command()(regrade.regrade)
_app.command()(export.export)
_app.add_typer(task.app, name="task")
_app.command()(midtrain.midtrain)
_app.command(cls=shell.WithCommand)(shell.shell)
_app.command()(doctor.doctor)
_app.add_typer(image.app, name="image")
_app.add_typer(weights.app, name="weights")
_app.command()(clean.clean)
_app.command()(schema.schema)


@_app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Evaluate and train coding agents in microVMs."""
    if version:
        from importlib import metadata

        print(metadata.version("envfarm"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the locale cannot spell must not cost the user a report.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(_app(prog_name="envfarm", standalone_mode=False))
    except typer.TyperException as error:
        _fail(error.format_message().replace("\n\t", " "), 2)
    except EnvfarmError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)


def _fail(message: str, status: int) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
