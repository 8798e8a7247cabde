"""The yield of each method, and what a user should know about the tasks."""

from collections import Counter
from collections.abc import Iterator, Sequence

from envfarm.authoring.synthesis import git
from envfarm.authoring.synthesis.baseline import Baseline
from envfarm.authoring.synthesis.candidates import Method, Rejection
from envfarm.authoring.synthesis.instructions import Author
from envfarm.authoring.synthesis.journal import Journal, Outcome
from envfarm.authoring.synthesis.project import Project
from envfarm.authoring.synthesis.settings import Settings

_NAMED = 5


def yield_table(outcomes: Sequence[Outcome], asked: Sequence[Method]) -> list[tuple[str, ...]]:
    tried = Counter(outcome.method for outcome in outcomes)
    ends = Counter((outcome.method, outcome.rejection) for outcome in outcomes)
    methods = [method for method in Method if method in asked or tried[method]]
    rows = [
        ("", *methods),
        ("tried", *(str(tried[m]) for m in methods)),
        ("kept", *(str(ends[m, None]) for m in methods)),
        ("yield", *(f"{ends[m, None] / tried[m]:.0%}" if tried[m] else "-" for m in methods)),
    ]
    causes = (cause for cause in Rejection if any(ends[m, cause] for m in methods))
    return rows + [(f"rejected: {c}", *(str(ends[m, c]) for m in methods)) for c in causes]


def notes(project: Project, settings: Settings, journal: Journal) -> Iterator[str]:
    if journal.header:
        yield from _about_tests(journal.header.baseline)
    authors = Counter(outcome.instruction for outcome in journal.outcomes)
    if parts := [f"{authors[author]} {author}" for author in Author if authors[author]]:
        yield f"Instructions: {'; '.join(parts)}."
    invalid = (o for o in journal.outcomes if o.rejection is Rejection.INVALID)
    if first := next(invalid, None):
        yield f"The first that did not validate: {' '.join(str(first.detail).split())}"
    if Method.REVERT in settings.methods and not git.is_checkout(project.root):
        yield "The repository has no git history, so there are no fixes to revert."
    if project.trimmed:
        yield f"Files outside its packages that were left out, for one snapshot: {project.trimmed}."
    if not project.shares_a_snapshot:
        yield (
            "Its packages are too large to write into each clone, so each task has a snapshot of"
            " its own. They take longer to start, and more of the cache."
        )


def _about_tests(baseline: Baseline) -> Iterator[str]:
    yield f"Tests: {len(baseline.tests)} used; {baseline.left_out} failed, flaked or were skipped."
    if baseline.missing:
        yield f"Some tests could not import {_some(baseline.missing)}. --pip adds a package."
    if copied := list(baseline.copies):
        yield f"The image has its own copy of {_some(copied)}, so the functions in it are not used."


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + " and others" * (len(names) > _NAMED)
