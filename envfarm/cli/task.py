"""`envfarm task`."""

import typer

from envfarm.cli import task_audit, task_new, task_synth, task_validate

app = typer.Typer(rich_markup_mode=None)
app.command()(task_new.new)
app.command()(task_validate.validate)
app.command()(task_audit.audit)
app.command()(task_synth.synth)


@app.callback(invoke_without_command=True)
def _task(context: typer.Context) -> None:
    """Make tasks, and check them before training on them."""
    if context.invoked_subcommand is None:
        print(context.get_help())
