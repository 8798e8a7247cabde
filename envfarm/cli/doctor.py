"""`envfarm doctor`."""

from typing import Annotated

import typer

from envfarm.cli.text import printable


def doctor(
    backend: Annotated[str, typer.Option(metavar="NAME", help="The backend to try.")] = "auto",
) -> None:
    """Check that this host can run VMs and train. Exits with 1 if VMs cannot run."""
    from envfarm.cli.display import Display
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.controller.progress import Progress
    from envfarm.farm.checkup import Verdict, check_host

    progress, failed = Progress(), False

    async def report() -> None:
        nonlocal failed
        async for finding in check_host(backend):
            failed |= finding.verdict is Verdict.FAIL
            print(
                f"{finding.verdict:<5} {finding.subject:<24} {printable(finding.detail)}",
                flush=True,
            )

    with Display(progress), progress.stage("checking"):
        status = run_until_signal(report())
    raise typer.Exit(status or int(failed))
