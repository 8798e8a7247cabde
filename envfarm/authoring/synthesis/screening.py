"""Lines up the candidates, and rejects those that can be rejected without validating them."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from envfarm.authoring.synthesis import editing
from envfarm.authoring.synthesis.baseline import Baseline
from envfarm.authoring.synthesis.candidates import (
    Candidate,
    Draft,
    Method,
    Rejection,
    fingerprint,
    in_turn,
)
from envfarm.authoring.synthesis.examples import Example
from envfarm.authoring.synthesis.functions import Function, statements
from envfarm.authoring.synthesis.giveaways import squeezed
from envfarm.authoring.synthesis.journal import Outcome
from envfarm.authoring.synthesis.lab import Failure, Job, Probe
from envfarm.authoring.synthesis.project import Project
from envfarm.authoring.synthesis.reverting import reverted

# A shorter body is no secret, and may be the same as another by chance.
_LEAST_COPIED_CHARS = 40


@dataclass
class Trial:
    candidate: Candidate
    outcome: Outcome
    required: Sequence[str] = ()
    job: Job | None = None
    failures: dict[str, Failure] | None = None
    examples: Sequence[Example] = ()


def line_up(
    project: Project, baseline: Baseline, methods: Sequence[Method], seed: int
) -> Iterator[Draft]:
    """Methods take turns, as do functions, so that a few tasks are already a varied set."""

    def functions(method: Method) -> Iterator[tuple[Function, bytes]]:
        run = [f for each in project.functions.values() for f in each if baseline.runs(f)]
        random.Random(f"{seed} {method}").shuffle(run)
        return ((function, project.workspace[function.path].data) for function in run)

    covered = {path: set(lines) for path, lines in baseline.covered.items()}
    plants = (
        editing.planted(f, text, covered[f.path], seed) for f, text in functions(Method.PLANT)
    )
    deletions = (editing.deleted(f, text) for f, text in functions(Method.DELETE))
    sources = {
        Method.PLANT: in_turn(plants),
        Method.DELETE: in_turn(deletions),
        Method.REVERT: reverted(project),
    }
    return in_turn(sources[method] for method in methods)


class Screen:
    """The first candidate to show some code or symptom claims it, whether or not it validates."""

    def __init__(
        self, project: Project, baseline: Baseline, most_tests: int, decided: Sequence[Outcome]
    ) -> None:
        self._project, self._baseline, self._most_tests = project, baseline, most_tests
        self._decided = {outcome.candidate for outcome in decided}
        self._codes = {o.code for o in decided if o.rejection is not Rejection.SAME_CODE}
        self._symptoms = {o.symptom for o in decided if o.rejection is not Rejection.SAME_TESTS}
        self._texts = {
            path: squeezed(file.data.decode(errors="replace"))
            for path, file in project.workspace.items()
        }

    def take(self, drafts: Iterable[Draft], count: int) -> list[Trial]:
        new = (draft for draft in drafts if draft.id not in self._decided)
        return [self._before_running(draft) for draft in islice(new, count)]

    def after_running(self, trial: Trial, probe: Probe) -> None:
        tests = (trial.job and trial.job.limits) or {}
        results = {name: probe.tests[name] for name in tests if name in probe.tests}
        failed = {name: result.failure for name, result in results.items() if not result.passed}
        trial.failures = {name: failure or Failure(type="") for name, failure in failed.items()}
        if probe.hung:
            trial.outcome.rejection = Rejection.HUNG
        elif len(results) < len(tests):
            trial.outcome.rejection = Rejection.BROKEN
        elif not failed:
            trial.outcome.rejection = Rejection.SURVIVED
        else:
            trial.outcome.symptom = _symptom(trial.candidate, failed)
            if trial.outcome.symptom in self._symptoms:
                trial.outcome.rejection = Rejection.SAME_TESTS
            self._symptoms.add(trial.outcome.symptom)

    def _before_running(self, draft: Draft) -> Trial:
        candidate = draft.make()
        outcome = Outcome(candidate=draft.id, method=candidate.method, code=candidate.code)
        outcome.rejection = candidate.rejection or self._fault_in_code(candidate)
        self._codes.add(candidate.code)
        if outcome.rejection:
            return Trial(candidate, outcome)
        required = self._baseline.required(candidate.functions, self._most_tests)
        if not (at_risk := self._baseline.at_risk(candidate.functions, required)):
            outcome.rejection = Rejection.UNTESTED
            return Trial(candidate, outcome)
        return Trial(candidate, outcome, required, self._baseline.job(candidate.files, at_risk))

    def _fault_in_code(self, candidate: Candidate) -> Rejection | None:
        correct = {path: self._project.workspace[path].data for path in candidate.files}
        if candidate.code is None:
            return Rejection.SYNTAX
        if candidate.code in self._codes or candidate.code == fingerprint(correct):
            return Rejection.SAME_CODE
        in_image = not candidate.functions and self._baseline.copies.keys() & candidate.files
        return (
            Rejection.COPIED if in_image or any(map(self._has_copy, candidate.functions)) else None
        )

    def _has_copy(self, function: Function) -> bool:
        """In the image, in any version, or word for word in another of the workspace's files."""
        if function.node.name in self._baseline.copies.get(function.path, ()):
            return True
        lines = self._project.workspace[function.path].data.splitlines()
        first = (statements(function.node) or function.node.body)[0].lineno
        text = b"".join(lines[first - 1 : function.lines.stop - 1]).decode(errors="replace")
        others = (other for path, other in self._texts.items() if path != function.path)
        return len(body := squeezed(text)) >= _LEAST_COPIED_CHARS and any(body in o for o in others)


def _symptom(candidate: Candidate, failed: Iterable[str]) -> str:
    place = sorted(candidate.files), [each.name for each in candidate.functions]
    return hashlib.sha256(ascii((place, sorted(failed))).encode()).hexdigest()[:16]
