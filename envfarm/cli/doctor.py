"""`envfarm doctor`."""

from typing import Annotated

import typer

from envfarm.cli.output import AsJson, reporting
from envfarm.cli.text import printable


def doctor(
    backend: Annotated[str, typer.Option(metavar="NAME", help="The backend to try.")] = "auto",
    as_json: AsJson = False,
) -> None:
    """Check that this host can run VMs and train. Exits with 1 if VMs cannot run."""
    from envfarm.cli.display import Display
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.controller.progress import Progress
    from envfarm.farm.checkup import Verdict, check_host

    progress, checks = Progress(), []

    async def report() -> None:
        async for finding in check_host(backend):
            checks.append(finding._asdict() | {"verdict": finding.verdict.lower()})
            print(
                f"{finding.verdict:<5} {finding.subject:<24} {printable(finding.detail)}",
                flush=True,
            )

    with reporting(as_json) as fields:
        with Display(progress), progress.stage("checking"):
            status = run_until_signal(report())
        status = status or int(any(check["verdict"] == Verdict.FAIL.lower() for check in checks))
        fields |= {"passed": not status, "checks": checks}
        raise typer.Exit(status)
