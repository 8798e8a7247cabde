"""A run's closing summary, as plain text."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from envfarm.cli.text import counted, duration, printable
from envfarm.episode import Status
from envfarm.policy.service import Spending
from envfarm.runs.rows import Phase
from envfarm.runs.summary import Estimate, Results, Summary

_CURVE_COLUMNS = 60
_CURVE_ROWS = 5
_SHOWN_ERRORS = 5


def render(summary: Summary, seconds: float) -> str:
    counts = ", ".join(f"{summary.statuses[status]} {status}" for status in Status)
    lines = [f"{counted(summary.statuses.total(), 'episode')} in {duration(seconds)}: {counts}"]
    for cause, count in summary.errors.most_common(_SHOWN_ERRORS):
        lines.append(f"  {count} x {printable(cause)}")
    if total := sum(summary.seconds.values()):
        shares = (f"{stage} {spent / total:.0%}" for stage, spent in summary.seconds.items())
        lines.append(f"Episode time, waits included: {', '.join(shares)}")
    if summary.spending:
        lines += _spending(summary.spending)
    if summary.stop_reason is not None:
        lines.append(f"Stopped early: {printable(summary.stop_reason)}")
        lines.append("  Unfinished episodes are left out, so the results favour short ones.")
    if summary.reward_curve:
        lines += ["", "Mean reward by training step", *_curve(summary.reward_curve)]
    for results in summary.results:
        lines += ["", *_results(results)]
    return "\n".join([*lines, *_heldout_change(summary.results)])


def _spending(spent: Spending) -> Iterator[str]:
    cost = "" if spent.cost is None else f", cost {spent.cost:,.4f}"
    yield (
        f"Policy: {counted(spent.requests, 'request')}, {spent.prompt_tokens:,} prompt tokens"
        f" ({spent.cached_tokens:,} cached), {spent.completion_tokens:,} completion tokens{cost}"
    )
    if spent.estimated:
        yield f"  Estimated: {counted(spent.estimated, 'request')} with no count from the server."


def _results(results: Results) -> Iterator[str]:
    title = {
        Phase.EVAL: "Evaluation",
        Phase.TRAIN: "Training, all steps",
        Phase.HELDOUT: f"Held-out, {'after' if results.step else 'before'} training",
    }[results.phase]
    unit = "group" if results.phase is Phase.TRAIN else "task"
    yield f"{title} ({counted(results.scored, 'episode')}, {counted(results.tasks, unit)})"
    yield f"  mean reward  {results.reward_mean:.3f}"
    for k, estimate in results.pass_at.items():
        yield f"  {'pass rate' if k == 1 else f'pass@{k}':<12} {_interval(estimate)}"


def _interval(estimate: Estimate) -> str:
    return f"{estimate.value:.3f}  (95% interval {estimate.low:.3f} to {estimate.high:.3f})"


def _heldout_change(results: Sequence[Results]) -> list[str]:
    rates = [r.pass_at[1].value for r in results if r.phase is Phase.HELDOUT]
    if len(rates) < 2:
        return []
    return [
        "",
        f"Held-out success: {rates[0]:.3f} -> {rates[-1]:.3f} ({rates[-1] - rates[0]:+.3f})",
    ]


def _curve(rewards: Sequence[float]) -> Iterator[str]:
    per_column = -(-len(rewards) // _CURVE_COLUMNS)
    columns = [fmean(rewards[i : i + per_column]) for i in range(0, len(rewards), per_column)]
    for row in reversed(range(_CURVE_ROWS)):
        eighths = (round(8 * (value * _CURVE_ROWS - row)) for value in columns)
        bars = "".join(" ▁▂▃▄▅▆▇█"[min(max(count, 0), 8)] for count in eighths)
        yield f"  {(row + 1) / _CURVE_ROWS:.1f} │{bars}".rstrip()
    yield f"  0.0 └{'─' * len(columns)} {counted(len(rewards), 'step')}"
