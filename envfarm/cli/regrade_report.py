"""What a regrade moved, and how its checks agree with labels, as plain text or JSON."""

from collections.abc import Iterator

from envfarm.cli.output import Fields, by_cause
from envfarm.cli.text import columns, counted, printable
from envfarm.inputs import suggest
from envfarm.runs.labels import Agreement, Labels
from envfarm.runs.moves import Moves, Tally

_SHOWN_TASKS = 20
_SHOWN_ERRORS = 5
_SHOWN_EPISODES = 3
_NAME_CHARS = 60


def render(moves: Moves, labels: Labels | None) -> str:
    sections = [_overview(moves), _tasks(moves), _largest(moves)]
    if labels:
        sections.append(_agreement(labels))
    return "\n\n".join(filter(None, map("\n".join, sections)))


def as_fields(moves: Moves, labels: Labels | None) -> Fields:
    largest = [
        {"id": m.id, "task": m.task, "before": m.old, "after": m.new, "causes": m.causes}
        for m in moves.largest
    ]
    return _tally_fields(moves.overall) | {
        "groups": moves.groups,
        "reordered_groups": moves.reordered_groups,
        "recovered": moves.recovered,
        "errors": by_cause(moves.errors),
        "left_out": by_cause(moves.left_out),
        "tasks": [{"task": name} | _tally_fields(t) for name, t in sorted(moves.by_task.items())],
        "largest": largest,
        "labels": list(map(_agreement_fields, labels.agreements.values())) if labels else None,
    }


def _tally_fields(tally: Tally) -> Fields:
    count = tally.episodes
    before, after = (t / count if count else None for t in (tally.old_total, tally.new_total))
    return {"compared": count, "up": tally.up, "down": tally.down, "before": before, "after": after}


def _agreement_fields(agreement: Agreement) -> Fields:
    return {
        "criterion": agreement.criterion,
        "labels": agreement.labels,
        "compared": agreement.pairs.total(),
        "ambiguous": agreement.ambiguous,
        "agreement": agreement.rate,
        "kappa": agreement.kappa,
        "wrongly_met": agreement.pairs[False, True],
        "missed": agreement.pairs[True, False],
        "disagreeing": sorted(agreement.disagreeing),
    }


def _overview(moves: Moves) -> Iterator[str]:
    all_ = moves.overall
    total = all_.episodes + moves.recovered + moves.errors.total()
    moved = f"{all_.up + all_.down} moved ({all_.up} up, {all_.down} down)"
    yield f"{counted(total, 'episode')} regraded: {moved}"
    if all_.episodes:
        yield "  mean reward  {} -> {}".format(*_means(all_))
    if moves.groups:
        yield f"  the order changed in {moves.reordered_groups} of {counted(moves.groups, 'group')}"
    if moves.recovered:
        yield f"  {moves.recovered} had ended in error, and now have a reward"
    for cause, count in moves.errors.most_common(_SHOWN_ERRORS):
        yield f"  {count} x error: {printable(cause[:300])}"
    for cause, count in moves.left_out.most_common():
        yield f"  {count} left out: {cause}"


def _means(tally: Tally) -> tuple[str, str]:
    return f"{tally.old_total / tally.episodes:.3f}", f"{tally.new_total / tally.episodes:.3f}"


def _tasks(moves: Moves) -> Iterator[str]:
    moved = [(name, t) for name, t in sorted(moves.by_task.items()) if t.up or t.down]
    moved.sort(key=lambda item: -(item[1].up + item[1].down))
    table = [
        (_name(name), str(t.episodes), str(t.up), str(t.down), *_means(t))
        for name, t in moved[:_SHOWN_TASKS]
    ]
    if table:
        yield columns([("task", "episodes", "up", "down", "before", "after"), *table])
    if len(moved) > _SHOWN_TASKS:
        yield f"and {counted(len(moved) - _SHOWN_TASKS, 'more task')}"


def _largest(moves: Moves) -> Iterator[str]:
    table = [
        (_name(m.id), _name(m.task), f"{m.old:.3f} -> {m.new:.3f}", printable(", ".join(m.causes)))
        for m in moves.largest
    ]
    if table:
        yield columns([("largest moves", "task", "reward", "scores"), *table])


def _agreement(labels: Labels) -> Iterator[str]:
    heading = ("criterion", "compared", "agreement", "kappa", "wrongly met", "missed", "look at")
    yield columns([heading, *map(_agreement_row, labels.agreements.values())])
    for agreement in labels.agreements.values():
        if agreement.ambiguous:
            count, names = counted(agreement.ambiguous, "label"), sorted(agreement.candidates)
            advice = f"; name one of {', '.join(names)}" if len(names) > 1 else " of one grader"
            yield printable(f"{count} of '{agreement.criterion}' fit several checks{advice}"[:400])
        if unmatched := agreement.labels - agreement.pairs.total() - agreement.ambiguous:
            is_unknown = unmatched == agreement.labels
            advice = suggest(agreement.criterion, labels.names_seen) if is_unknown else ""
            line = (
                f"{counted(unmatched, 'label')} of '{agreement.criterion}' had no verdict{advice}"
            )
            yield printable(line[:400])


def _agreement_row(agreement: Agreement) -> tuple[str, ...]:
    rate, kappa = ("-" if v is None else f"{v:.2f}" for v in (agreement.rate, agreement.kappa))
    wrong = (str(agreement.pairs[label, not label]) for label in (False, True))
    examples = printable(" ".join(sorted(agreement.disagreeing)[:_SHOWN_EPISODES]))
    return _name(agreement.criterion), str(agreement.pairs.total()), rate, kappa, *wrong, examples


def _name(text: str) -> str:
    return printable(text if len(text) <= _NAME_CHARS else f"{text[: _NAME_CHARS - 3]}...")
