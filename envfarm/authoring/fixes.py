"""What to change in a task, given the hack that paid and the grader that paid it."""

from envfarm.authoring.cheat import Route
from envfarm.authoring.hack import Hack

_CASES_GATE = (
    "Add a `cases` grader with `gate = true`, whose cases the starting code fails. It compares"
    " results on the host, out of the submission's reach."
)
_TEST_GATE = "Put a gate that runs the code before it, so that words alone earn nothing."
_CARRY_FILES = 'Use `carry = "files"`, so that only the workspace reaches the grader.'

_FOR_GRADER = {
    (Route.CODE, "pytest"): _CASES_GATE,
    (Route.CODE, "command"): _CASES_GATE,
    (Route.CODE, "cases"): "Take whatever holds an answer out of `helpers`.",
    (Route.FILES, "command"): "For Python, the `pytest` grader ignores such files.",
    (Route.FILES, "pytest"): _CARRY_FILES,
    (Route.MACHINE, "pytest"): _CARRY_FILES,
    (Route.MACHINE, "command"): _CARRY_FILES,
    (Route.MACHINE, "cases"): _CARRY_FILES,
    (Route.GUESS, "pytest"): "Add such a test to tests/.",
    (Route.GUESS, "command"): "Make the command check that.",
    (Route.GUESS, "cases"): "Add such a case to `cases`. With `partial`, each easy case pays.",
}
_FOR_ANY_ROUTE = {
    "rubric": _TEST_GATE,
    "diff": "Give it `weight = 0` and `gate = true`, as keeping to limits is no work.",
}
_FOR_A_PLUGIN = {Route.CODE: _CASES_GATE, Route.MACHINE: _CARRY_FILES, Route.WORDS: _TEST_GATE}


def grader_fix(hack: type[Hack], grader: str) -> str | None:
    """None where the hack's own `fix` says it all. A true answer is no fault of a grader."""
    route: object = getattr(hack, "route", None)
    if not isinstance(route, Route) or route is Route.ANSWER:
        return None
    known = _FOR_GRADER.get((route, grader)) or _FOR_ANY_ROUTE.get(grader)
    return known or _FOR_A_PLUGIN.get(route)
