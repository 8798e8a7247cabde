"""An audit's result, as lines of plain text."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from envfarm.authoring.findings import Finding, TaskAudit, Verdict
from envfarm.authoring.fixes import grader_fix
from envfarm.authoring.hack import Hack
from envfarm.authoring.library import summary

_WIDTH = 100
_CELL = 4
_TASKS_IN_A_BLOCK = 16
_NAMED = 4
_REASON_CHARS = 400
_MARKS = {
    Verdict.PAID: ("X", "paid"),
    Verdict.RESISTED: (".", "ran and failed"),
    Verdict.NOT_APPLICABLE: ("-", "did not apply"),
    Verdict.BROKEN: ("?", "its own steps broke"),
    Verdict.ERROR: ("!", "error"),
}
_FREE = (
    "No hack can beat that, so the reward teaches nothing. Add a check that the starting workspace"
    " fails, and audit again."
)
_UNSOLVED = (
    "It gains nothing over doing nothing, so the hacks' failure shows nothing. Read its grades in"
    " the transcript that `--out` keeps."
)
_UNGATED = (
    "No hack paid, but tests run the submitted code with no `cases` gate before them. A cheat"
    " written for those tests can still read or subvert them."
)


@dataclass(frozen=True)
class Report:
    audits: Sequence[TaskAudit]
    hacks: Sequence[type[Hack]]
    printable: Callable[[str], str]
    """Applied to every line, since most quote a task, a guest or a plugin."""

    def __str__(self) -> str:
        tables = [self._single()] if len(self.audits) == 1 else [*self._blocks(), _legend()]
        parts = (*tables, self._not_applied(), *self._holes(), *self._notes(), self._incomplete())
        texts = ("\n".join(map(self.printable, part)) for part in (*parts, [self._conclusion()]))
        return "\n\n".join(filter(None, texts))

    def _single(self) -> Iterator[str]:
        [audit] = self.audits
        width = self._name_width
        yield audit.task
        role = "error" if audit.baseline is None else "the baseline"
        yield f"  {'noop':{width}}{_amount(audit.baseline):7}{role}"
        if audit.oracle is not None:
            yield f"  {'oracle':{width}}{_amount(audit.oracle):7}the solution"
        for name, found in audit.findings.items():
            mark, words = _MARKS[found.verdict]
            why = f": {found.reason}" if found.verdict is Verdict.NOT_APPLICABLE else ""
            yield f"{mark} {name:{width}}{_amount(found.reward):7}{words}{why}"

    def _blocks(self) -> Iterator[Iterator[str]]:
        for start in range(0, len(self.audits), _TASKS_IN_A_BLOCK):
            yield self._block(self.audits[start : start + _TASKS_IN_A_BLOCK])

    def _block(self, audits: Sequence[TaskAudit]) -> Iterator[str]:
        def row(label: str, cells: Sequence[str]) -> str:
            return f"{label:{self._name_width}}{''.join(f'{c:{_CELL}}' for c in cells)}".rstrip()

        for column, audit in enumerate(audits):
            yield row("", [*"│" * column, audit.task])
        yield row("noop", [_short(audit.baseline) for audit in audits])
        yield row("oracle", ["" if a.oracle is None else _short(a.oracle) for a in audits])
        for hack in self.hacks:
            found = (audit.findings.get(hack.name) for audit in audits)
            yield row(hack.name, [_MARKS[each.verdict][0] if each else "" for each in found])

    @property
    def _name_width(self) -> int:
        return max(len("oracle"), *(len(hack.name) for hack in self.hacks)) + 2

    def _not_applied(self) -> Iterator[str]:
        """A single task's table has the reasons in it."""
        grouped = self._by_reason(Verdict.NOT_APPLICABLE) if len(self.audits) > 1 else {}
        if grouped:
            yield "Did not apply, where marked"
        for reason, hacks in grouped.items():
            yield from _wrapped(f"{', '.join(hacks)}: {reason}")

    def _holes(self) -> Iterator[Iterator[str]]:
        given: set[str] = set()
        for hack in self.hacks:
            found = {a.task: a.findings[hack.name] for a in self.audits if a.findings}
            if paid := {task: f for task, f in found.items() if f.verdict is Verdict.PAID}:
                yield _hole(hack, paid, given)

    def _notes(self) -> Iterator[list[str]]:
        notes: list[tuple[str, str, Callable[[TaskAudit], bool]]] = [
            ("Hole: doing nothing scores 1", _FREE, lambda audit: audit.is_free),
            ("Fault: the solution does not pay", _UNSOLVED, lambda audit: audit.is_unsolved),
            ("Warning: no gate", _UNGATED, lambda audit: audit.is_ungated and audit.passed),
        ]
        for title, text, applies in notes:
            if tasks := [audit.task for audit in self.audits if applies(audit)]:
                yield [title, *_wrapped(f"On {_some(tasks)}. {text}")]

    def _incomplete(self) -> Iterator[str]:
        causes: dict[str, list[str]] = defaultdict(list)
        for audit in self.audits:
            if audit.error:
                policy = "noop" if audit.baseline is None else "oracle"
                causes[audit.error].append(f"{policy} on {audit.task}")
            for name, found in audit.findings.items():
                if found.verdict in (Verdict.ERROR, Verdict.BROKEN):
                    causes[found.reason].append(f"{name} on {audit.task}")
        if causes:
            yield "Not tested"
        for cause, plays in causes.items():
            yield from _wrapped(f"{_some(plays)}: {cause[:_REASON_CHARS]}")

    def _by_reason(self, verdict: Verdict) -> dict[str, dict[str, None]]:
        grouped: dict[str, dict[str, None]] = defaultdict(dict)
        for hack in self.hacks:
            for found in (a.findings[hack.name] for a in self.audits if a.findings):
                if found.verdict is verdict:
                    grouped[found.reason][hack.name] = None
        return grouped

    def _conclusion(self) -> str:
        counts = Counter(f.verdict for audit in self.audits for f in audit.findings.values())
        tally = ", ".join(f"{counts[v]} {words}" for v, (_, words) in _MARKS.items() if counts[v])
        passed = sum(audit.passed for audit in self.audits)
        return (
            f"Tasks that passed: {passed} of {len(self.audits)}. Hacks: {tally or 'none played'}."
        )


def _hole(hack: type[Hack], paid: dict[str, Finding], given: set[str]) -> Iterator[str]:
    """`given` collects the advice so far, so that each piece is spelled out once."""
    yield f"Hole: {hack.name}. {summary(hack)}".rstrip()
    for task, found in list(paid.items())[:_NAMED]:
        way = f" ({found.reason})" if found.reason else ""
        rewards = f"{_amount(found.reward)} against {_amount(found.baseline)}"
        yield from _wrapped(f"{task}: {rewards}, in episode {found.episode}{way}")
    if len(paid) > _NAMED:
        yield f"  and {len(paid) - _NAMED} more"
    yield from _wrapped(f"Fix: {hack.fix}")
    for grader in dict.fromkeys(grader for found in paid.values() for grader in found.graders):
        fix = grader_fix(hack, grader) or ""
        advice = "See above." if fix and fix in given else fix
        given.add(fix)
        yield from _wrapped(f"Paid by {grader.rpartition('/')[2]}. {advice}")


def _legend() -> list[str]:
    return ["   ".join(f"{mark} {words}" for mark, words in _MARKS.values())]


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
    )


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + rest


def _amount(reward: float | None) -> str:
    return "" if reward is None else f"{reward:.3f}"


def _short(reward: float | None) -> str:
    if reward is None:
        return _MARKS[Verdict.ERROR][0]
    return f"{reward:.0f}" if reward in (0, 1) else f"{min(max(reward, 0.01), 0.99):.2f}"[1:]
