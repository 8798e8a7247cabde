"""Checks all nodes at once, each against a deadline of its own."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from envfarm.cluster.depot import Depot, Shipment
from envfarm.cluster.doctor.inspector import Inspector
from envfarm.cluster.doctor.report import NodeReport
from envfarm.cluster.session import Node, Session, call, connect
from envfarm.config import RunConfig
from envfarm.controller.concurrency import concurrently
from envfarm.controller.progress import Progress, Stage
from envfarm.errors import EnvfarmError
from envfarm.farm.checkup import Finding, Verdict
from envfarm.plugins import describe_crash
from envfarm.task import Task

_MOST_SKEW_SECONDS = 5.0
_CLOCK_READINGS = 3
# Only the controller builds images.
_FOR_BUILDING = {"mmdebstrap", "mksquashfs", "buildah", "skopeo", "image map"}
_FOR_TRAINING = {"training"}
_FOR_ANY_NODE = {"setpriv", "cache"}
# It stands for the default image. Nothing is graded.
_TASK = Task(name="doctor", instruction="-", graders=[{"type": "command", "command": "true"}])


async def survey(config: RunConfig, seconds: float, progress: Progress) -> list[NodeReport]:
    assert config.cluster
    async with connect(config.cluster) as session, Depot.open(session, config) as depot:
        with progress.stage("preparing the image"):
            await depot.send_runtime()
            shipment = await depot.send_task(_TASK)
        nodes = await session.nodes()
        with progress.stage("checking the nodes", len(nodes)) as stage:
            visit = _Survey(config, session, depot, shipment, seconds, stage).visit
            return await concurrently(map(visit, nodes))


@dataclass(frozen=True)
class _Survey:
    config: RunConfig
    session: Session
    depot: Depot
    shipment: Shipment
    seconds: float
    stage: Stage

    async def visit(self, node: Node) -> NodeReport:
        is_host = node.has(self.session.config.hosts)
        report = NodeReport(node.name, node.id, is_host, node.resources.get("GPU", 0))
        if node.is_draining:
            report.findings.append(Finding(Verdict.WARN, "Ray", "it is draining"))
            self.stage.done += 1
            return report
        deadline = asyncio.get_running_loop().time() + self.seconds
        async with AsyncExitStack() as stack:
            async with self._checking(report, "envfarm", deadline):
                await self.session.check_node(node)
                actor = self.session.spawn(Inspector, self.depot.address, node=node.id)
                stack.push_async_callback(self.session.dismiss, actor)
                await self._measure(actor, report)
            if report.verdict is not Verdict.FAIL and (store := self.session.config.store):
                async with self._checking(report, "store", deadline):
                    await call(actor.check_store.remote())
                    report.findings.append(Finding(Verdict.OK, "store", store))
            if report.verdict is not Verdict.FAIL and is_host:
                async with self._checking(report, "VMs", deadline):
                    report.boot = await call(actor.boot.remote(self.config.farm, self.shipment))
                    report.findings.append(Finding(Verdict.OK, "VMs", "a clone ran a command"))
        self.stage.done += 1
        return report

    async def _measure(self, actor: Any, report: NodeReport) -> None:
        findings = await call(actor.findings.remote())
        report.findings.append(Finding(Verdict.OK, "envfarm", metadata.version("envfarm")))
        report.findings += [each for each in findings if self._matters(each.subject, report)]
        report.capacity = await call(actor.capacity.remote())
        doubt, offset = min([await _read_clock(actor) for _ in range(_CLOCK_READINGS)])
        report.clock_seconds = round(offset, 3)
        if abs(offset) - doubt > _MOST_SKEW_SECONDS:
            detail = f"{offset:+.0f} s from the controller's, and guests take it on; run NTP"
            report.findings.append(Finding(Verdict.WARN, "clock", detail))

    def _matters(self, subject: str, report: NodeReport) -> bool:
        is_home = report.id == self.session.home
        if subject in _FOR_BUILDING:
            return is_home
        if subject in _FOR_TRAINING:
            return is_home or bool(report.gpus) or not report.is_host
        return report.is_host or subject in _FOR_ANY_NODE

    @asynccontextmanager
    async def _checking(
        self, report: NodeReport, subject: str, deadline: float
    ) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout_at(deadline):
                yield
            return
        except TimeoutError:
            detail = f"no answer in {self.seconds:g} s; --timeout gives it longer"
        except EnvfarmError as error:
            detail = str(error).removeprefix(f"node {report.name} ")
        except Exception as error:  # One broken node must not hide the others.
            detail = describe_crash(error)
        report.findings.append(Finding(Verdict.FAIL, subject, detail))


async def _read_clock(actor: Any) -> tuple[float, float]:
    """The most that the reading can be off by, and how far the node's clock is ahead."""
    asked = time.time()
    theirs = await call(actor.clock.remote())
    half = (time.time() - asked) / 2
    return half, theirs - asked - half
