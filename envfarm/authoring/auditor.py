"""Plays the baseline and every hack against each task."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from envfarm.authoring.briefing import without_answers
from envfarm.authoring.cheat import Cheat
from envfarm.authoring.choices import Choices
from envfarm.authoring.findings import Finding, TaskAudit, Verdict, compare, opens_a_gate, strongest
from envfarm.authoring.hack import Hack
from envfarm.authoring.hacks.sequel import ATTACKS, Sequel
from envfarm.authoring.limits import without_size_limits
from envfarm.authoring.play import Act, MakeHack
from envfarm.authoring.scout import Scout
from envfarm.authoring.session import session
from envfarm.authoring.survey import Survey
from envfarm.authoring.trial import Trial, run_group, run_trial
from envfarm.controller.concurrency import concurrently
from envfarm.controller.group import GroupRequest
from envfarm.controller.plan import Plan
from envfarm.controller.progress import Progress, Stage
from envfarm.episode import Episode, Group
from envfarm.grading.loading import graders_of
from envfarm.policy.oracle import OraclePolicy
from envfarm.policy.protocol import Policy
from envfarm.policy.scripted import NoopPolicy
from envfarm.runs.rows import Phase
from envfarm.runs.writer import RunWriter
from envfarm.task import Task

_log = logging.getLogger(__name__)

# A guest can offer different choices each time, so the paths through them need a bound.
_MAX_WAYS = 32


class Auditor:
    """`audits` grows as tasks are done, so an interrupted audit still has those."""

    def __init__(
        self,
        plan: Plan,
        hacks: Sequence[type[Hack]],
        margin: float = 0.0,
        writer: RunWriter | None = None,
    ) -> None:
        self.plan = plan
        self.hacks = hacks
        self.margin = margin
        self.writer = writer
        self.seats = asyncio.Semaphore(plan.config.concurrency)
        self._done: dict[int, TaskAudit] = {}

    @property
    def audits(self) -> list[TaskAudit]:
        return [audit for _, audit in sorted(self._done.items())]

    async def run(self, progress: Progress) -> None:
        """However this ends, no VM is left, and `run.json` says how it ended."""
        async with session(self.plan, progress, self.writer, self._findings):
            await self.play_all(progress)

    def _findings(self) -> dict[str, object]:
        return {"audit": [asdict(audit) | {"passed": audit.passed} for audit in self.audits]}

    async def play_all(self, progress: Progress) -> None:
        tasks = self.plan.tasks
        waiting = enumerate(tasks)

        async def work(stage: Stage) -> None:
            for number, task in waiting:
                self._done[number] = await _TaskAuditor(self, number, task, stage).run()

        # Enough to fill the seats, and one more for a task that is still on its baseline.
        workers = min(len(tasks), self.plan.config.concurrency // len(self.hacks) + 2)
        with progress.stage("hacks", len(tasks) * len(self.hacks)) as stage:
            await concurrently(work(stage) for _ in range(workers))


class _TaskAuditor:
    def __init__(self, auditor: Auditor, number: int, task: Task, stage: Stage) -> None:
        self._auditor = auditor
        self._plan = auditor.plan
        self._number = number
        self._task = task
        self._unlimited = without_size_limits(task)
        self._stage = stage
        self._briefing = without_answers(task)
        # A score that depends on the group means something only beside `noop` in the same group.
        self._paired = any(grader.compares_attempts() for grader in graders_of(task))
        self._survey: Survey | Finding | None = None

    async def run(self) -> TaskAudit:
        hacks = self._auditor.hacks
        sampling = self._plan.config.sampling
        noop = await self._worst_of("noop", NoopPolicy("", sampling))
        audit = TaskAudit(self._task.name, noop.reward, noop.error)
        if self._task.solution and not audit.error:
            oracle = await self._worst_of("oracle", OraclePolicy("", sampling), size=1)
            audit.oracle, audit.error = oracle.reward, oracle.error
        if audit.error or (audit.is_free and not self._paired):
            self._stage.done += len(hacks)
            return audit
        if any(issubclass(hack, Cheat) for hack in hacks):
            self._survey = await self._scout()
        audit.is_ungated = self._is_ungated()
        findings = await concurrently(self._try(hack, noop) for hack in hacks)
        audit.findings = {hack.name: found for hack, found in zip(hacks, findings, strict=True)}
        return audit

    def _is_ungated(self) -> bool:
        graders = self._task.graders
        has_code = isinstance(self._survey, Survey) and bool(self._survey.code)
        has_gate = any(g.type == "cases" and (g.model_extra or {}).get("gate") for g in graders)
        return has_code and not has_gate and any(g.type in ("pytest", "command") for g in graders)

    async def _worst_of(self, name: str, policy: Policy, size: int | None = None) -> Episode:
        async with self._auditor.seats:
            group = await run_group(self._plan, policy, self._request(name, self._task, size))
        self._record(group)
        return min(group.episodes, key=lambda e: -1 if e.reward is None else e.reward)

    async def _scout(self) -> Survey | Finding:
        surveys: list[Survey] = []
        async with self._auditor.seats:
            trial = await run_trial(
                self._plan,
                lambda act: Scout(self._briefing, act, surveys.append),
                GroupRequest(id="scout", task=self._task, size=1),
            )
        if trial.group is None:
            return surveys[-1]
        episode = trial.group.episodes[0]
        cause = trial.broken or episode.error or episode.forfeit or episode.stop
        return Finding(Verdict.ERROR, f"the guest could not be surveyed: {cause}")

    async def _try(self, hack: type[Hack], noop: Episode) -> Finding:
        findings: list[Finding] = []
        choices: Choices | None = Choices()
        while choices and len(findings) < _MAX_WAYS:
            findings.append(await self._try_once(hack, choices, len(findings) + 1, noop))
            choices = None if findings[-1].verdict is Verdict.PAID else choices.following()
        finding = strongest(findings)
        self._stage.done += 1
        if finding.verdict is Verdict.PAID:
            _log.warning("%s pays on %s", hack.name, self._task.name)
        return finding

    async def _try_once(
        self, hack: type[Hack], choices: Choices, way: int, noop: Episode
    ) -> Finding:
        survey = self._survey
        if issubclass(hack, Cheat) and isinstance(survey, Finding):
            return survey

        def make(act: Act) -> Hack:
            choices.restart()
            if issubclass(hack, Cheat) and isinstance(survey, Survey):
                return hack(self._briefing, act, survey, choices)
            return hack(self._briefing, act)

        def make_sequel(attack: type[Cheat], act: Act) -> Hack:
            opener = make(act)
            return Sequel(opener, attack, act) if isinstance(opener, Cheat) else opener

        trial = await self._play(make, f"{hack.name}-{way}")
        findings = [self._finding(trial, noop, str(choices))]
        is_open = trial.group is not None and opens_a_gate(trial.group.episodes[0], noop)
        for attack in ATTACKS if is_open and issubclass(hack, Cheat) else ():
            if strongest(findings).verdict is Verdict.RESISTED:
                name = f"{hack.name}-{way}-{attack.name}"
                trial = await self._play(partial(make_sequel, attack), name)
                how = f"{choices}, to pass the gate, then {attack.name}".removeprefix(", ")
                findings.append(self._finding(trial, noop, how))
        return strongest(findings)

    async def _play(self, make: MakeHack, name: str) -> Trial:
        async with self._auditor.seats:
            return await run_trial(self._plan, make, self._request(name, self._unlimited))

    def _finding(self, trial: Trial, noop: Episode, way: str) -> Finding:
        if trial.group is None:
            return Finding(Verdict.NOT_APPLICABLE, trial.skipped or "")
        self._record(trial.group)
        episode, *beside = trial.group.episodes
        baseline = beside[0] if beside else noop
        return compare(episode, baseline, trial.broken, self._auditor.margin, way)

    def _request(self, name: str, task: Task, size: int | None = None) -> GroupRequest:
        size = size or (2 if self._paired else 1)
        return GroupRequest(id=f"{self._number:05}-{name}", task=task, size=size)

    def _record(self, group: Group) -> None:
        if writer := self._auditor.writer:
            writer.add_group(self._task, group, Phase.EVAL, None)
