"""Verdicts as plain text: all of it for a few tasks, and what matters most for many."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from envfarm.authoring.validation.verdict import Fault, Kind, Verdict, some

_WIDTH = 100
_MOST_ROWS = 40
_MOST_EXPLAINED = 10
_MOST_REMARKS = 10
_OUTPUT_LINES = 40
_LINE_CHARS = 300


def report(verdicts: Sequence[Verdict], printable: Callable[[str], str]) -> str:
    """`printable` is applied to every line, since most quote a task or a guest."""
    failed = [verdict for verdict in verdicts if not verdict.passed]
    explained = _most_telling(failed)
    parts = (
        _table(verdicts) if len(verdicts) <= _MOST_ROWS else (),
        *(_fault(verdict.task, fault) for verdict in explained for fault in verdict.faults),
        _by_kind(failed) if len(explained) < len(failed) else (),
        _remarks("Not checked", ((v.task, text) for v in verdicts for text in v.unchecked)),
        _remarks("Notes", ((v.task, text) for v in verdicts for text in v.notes)),
        [_conclusion(verdicts)],
    )
    return "\n\n".join(filter(None, ("\n".join(map(printable, part)) for part in parts)))


def _table(verdicts: Sequence[Verdict]) -> Iterator[str]:
    rows = [("task", "solution", "nothing", "result")]
    rows += [(v.task, _rewards(v.solution), _rewards(v.nothing), _result(v)) for v in verdicts]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _rewards(rewards: Sequence[float | None]) -> str:
    shown = ["error" if reward is None else f"{reward:.3g}" for reward in rewards]
    if len(set(shown)) > 1:
        return " ".join(f"{value} (x{count})" for value, count in Counter(shown).items())
    return shown[0] if shown else "-"


def _result(verdict: Verdict) -> str:
    if verdict.passed:
        return "ok, but not fully checked" if verdict.unchecked else "ok"
    return ", ".join(dict.fromkeys(fault.kind for fault in verdict.faults))


def _most_telling(failed: Sequence[Verdict]) -> list[Verdict]:
    """An example of each kind of fault, and then the first of the rest."""
    examples: dict[Kind, int] = {}
    for number, verdict in enumerate(failed):
        for fault in verdict.faults:
            examples.setdefault(fault.kind, number)
    numbers = list(dict.fromkeys([*examples.values(), *range(len(failed))]))
    return [failed[number] for number in sorted(numbers[:_MOST_EXPLAINED])]


def _fault(task: str, fault: Fault) -> Iterator[str]:
    yield from _wrapped(f"{task}: {fault.kind}: {fault.message}", "")
    lines = fault.output.expandtabs(4).replace("\r\n", "\n").rstrip().split("\n")
    if (extra := len(lines) - _OUTPUT_LINES) > 1:
        half = _OUTPUT_LINES // 2
        lines[half:-half] = [f"[{extra} more lines]"]
    for line in lines if fault.output else ():
        # The end of a long line may hold the cause, as in the error of a failed set-up.
        pieces = [line[at : at + _LINE_CHARS] for at in range(0, len(line), _LINE_CHARS)]
        yield from (f"  | {piece}".rstrip() for piece in pieces or [""])


def _by_kind(failed: Sequence[Verdict]) -> Iterator[str]:
    yield "All faults, by kind. --json gives each in full."
    for kind in Kind:
        if tasks := [v.task for v in failed if any(fault.kind is kind for fault in v.faults)]:
            yield from _wrapped(f"{kind} ({len(tasks)}): {some(tasks)}")


def _remarks(title: str, remarks: Iterable[tuple[str, str]]) -> Iterator[str]:
    tasks: dict[str, list[str]] = defaultdict(list)
    for task, text in remarks:
        tasks[text].append(task)
    if tasks:
        yield title
    for text in sorted(tasks, key=lambda text: -len(tasks[text]))[:_MOST_REMARKS]:
        yield from _wrapped(f"{some(tasks[text])}: {text}")
    if len(tasks) > _MOST_REMARKS:
        yield f"  and {len(tasks) - _MOST_REMARKS} more, which --json gives"


def _conclusion(verdicts: Sequence[Verdict]) -> str:
    valid = [verdict for verdict in verdicts if verdict.passed]
    partly = sum(bool(verdict.unchecked) for verdict in valid)
    caveat = f" Of those, not fully checked: {partly}." if partly else ""
    return f"Tasks that passed: {len(valid)} of {len(verdicts)}.{caveat}"


def _wrapped(text: str, indent: str = "  ") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=f"{indent}  ",
        break_on_hyphens=False,
        break_long_words=False,
    )
