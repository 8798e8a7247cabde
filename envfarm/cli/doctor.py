"""`envfarm doctor`."""

from typing import Annotated

import typer

from envfarm.cli.options import Assignments
from envfarm.cli.output import AsJson, Fields, reporting
from envfarm.cli.text import printable
from envfarm.errors import InputError

_CLUSTER_HELP = "Check every node of the Ray cluster at HOST:PORT."
_TIMEOUT_HELP = "With --cluster, how long a node may take."


def doctor(
    backend: Annotated[str, typer.Option(metavar="NAME", help="The backend to try.")] = "auto",
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help=_CLUSTER_HELP)] = None,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, max=86400, help=_TIMEOUT_HELP)
    ] = 300,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Check that this host or a cluster can run VMs and train. Exits with 1 if VMs cannot run."""
    with reporting(as_json) as fields:
        if cluster is not None:
            from envfarm.cli.doctor_cluster import check_cluster

            raise typer.Exit(check_cluster(cluster, backend, assignments or [], timeout, fields))
        if assignments:
            raise InputError("--set: applies only with --cluster")
        raise typer.Exit(_check_this_host(backend, fields))


def _check_this_host(backend: str, fields: Fields) -> int:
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

    with Display(progress), progress.stage("checking"):
        status = run_until_signal(report())
    status = status or int(any(check["verdict"] == Verdict.FAIL.lower() for check in checks))
    fields |= {"passed": not status, "checks": checks}
    return status
