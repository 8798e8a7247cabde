"""Reads the faults out of a task's episodes. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from envfarm.authoring.validation.verdict import Fault, Kind, some
from envfarm.episode import Episode, Score, Status, ToolCall
from envfarm.harness.shell_tool import FAILURE_NOTE

SOLUTION = "the solution"
NOTHING = "doing nothing"


def faults_of(
    solution: Sequence[Episode], nothing: Sequence[Episode], nothing_may_pass: bool = False
) -> Iterator[Fault]:
    """A reward that varies is one fault, flakiness, and not also a wrong reward."""
    yield from _errors(solution, nothing)
    solution, nothing = _scored(solution), _scored(nothing)
    if solution and all(episode.reward != 1 for episode in solution):
        message = f"{SOLUTION} scores {solution[0].reward:.3g}, and should score 1"
        yield Fault(Kind.UNSOLVED, message, account(solution[0]))
    if nothing and all(episode.reward for episode in nothing) and not nothing_may_pass:
        message = f"{NOTHING} scores {nothing[0].reward:.3g}, and should score 0"
        yield Fault(Kind.FREE_REWARD, message, _payers(nothing[0]))
    yield from _disagreement(SOLUTION, solution)
    yield from _disagreement(NOTHING, nothing)


def judged_faults(solution: Sequence[Episode], nothing: Sequence[Episode]) -> Iterator[Fault]:
    """A judge seldom gives exactly 1 or 0, but it must prefer the solution."""
    yield from _errors(solution, nothing)
    for good, empty in zip(_scored(solution), _scored(nothing), strict=False):
        if (good.reward or 0) <= (empty.reward or 0):
            message = (
                f"with its judge, {SOLUTION} scores {good.reward:.3g} and {NOTHING}"
                f" {empty.reward:.3g}"
            )
            yield Fault(Kind.UNSOLVED, message, account(good) or _payers(empty))


def judged_notes(solution: Sequence[Episode], nothing: Sequence[Episode]) -> Iterator[str]:
    for policy, episodes, ideal in ((SOLUTION, solution, 1), (NOTHING, nothing, 0)):
        for episode in _scored(episodes):
            if episode.reward != ideal:
                yield f"with its judge, {policy} scores {episode.reward:.3g}"


def _errors(solution: Sequence[Episode], nothing: Sequence[Episode]) -> Iterator[Fault]:
    """One for each policy that met an error, or one in all if the cause is the same."""
    causes: dict[str, list[str]] = defaultdict(list)
    for policy, episodes in ((SOLUTION, solution), (NOTHING, nothing)):
        if failed := next((e for e in episodes if e.status is Status.ERROR), None):
            causes[str(failed.error)].append(policy)
    for cause, policies in causes.items():
        yield Fault(Kind.ERROR, f"no reward for {' or for '.join(policies)}", cause)


def account(episode: Episode) -> str:
    """Why an episode fell short of 1: what its commands and its graders said."""
    parts = [f"{_name(call)}: {call.output.strip()}" for call in _telling_calls(episode)]
    if episode.status is Status.TRUNCATED:
        parts.append(f"the episode was stopped: {episode.stop}")
    if episode.forfeit:
        parts.append(f"nothing could be graded: {episode.forfeit}")
    parts += [_said(name, score) for name, score in _scores(episode) if score.value < 1]
    return "\n".join(parts)


def _scored(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.reward is not None]


def _scores(episode: Episode) -> list[tuple[str, Score]]:
    return [(grade.grader, grade.score) for grade in episode.grades if grade.score]


def _said(grader: str, score: Score) -> str:
    return f"{grader} gave {score.value:.3g}: {score.reason.strip()}".removesuffix(": ")


def _payers(episode: Episode) -> str:
    paid = (g for g in episode.grades if g.weight and g.score and g.score.value)
    return "\n".join(_said(grade.grader, grade.score) for grade in paid if grade.score)


def _telling_calls(episode: Episode) -> Iterator[ToolCall]:
    for call in (call for turn in episode.turns for call in turn.tool_calls):
        printed = _is_the_script(call) and call.output != "[No output.]"
        if printed or call.failed or FAILURE_NOTE.search(call.output):
            yield call


def _is_the_script(call: ToolCall) -> bool:
    return call.tool == "shell" and "solve.sh" in call.args.get("command", "")


def _name(call: ToolCall) -> str:
    return "solve.sh" if _is_the_script(call) else call.tool


def _disagreement(policy: str, episodes: Sequence[Episode]) -> Iterator[Fault]:
    flaky = _flaky_checks(episodes)
    rewards = [f"{episode.reward:.3g}" for episode in episodes]
    if not flaky and len({episode.reward for episode in episodes}) <= 1:
        return
    named = f"; flaky: {some(list(flaky))}" if flaky else ""
    lines = [f"{name}: {history}" for name, history in flaky.items()]
    worst = min(episodes, key=lambda episode: episode.reward or 0)
    message = f"repeats of {policy} disagree, with rewards {', '.join(rewards)}{named}"
    yield Fault(Kind.FLAKY, message, "\n".join([*lines, account(worst)]))


def _flaky_checks(episodes: Sequence[Episode]) -> dict[str, str]:
    """A check that is absent from a repeat proves nothing: a gate may have skipped its grader."""
    values: dict[tuple[int, str], list[float]] = defaultdict(list)
    for episode in episodes:
        for index, grade in enumerate(episode.grades):
            # Checks that share a name count as the worst of them.
            checks = sorted(grade.score.checks if grade.score else (), key=lambda c: -c.value)
            for name, value in {check.name: check.value for check in checks}.items():
                values[index, name].append(value)
    return {
        name: f"passed {seen.count(1)} of {len(seen)} times"
        for (_, name), seen in values.items()
        if len(set(seen)) > 1
    }
