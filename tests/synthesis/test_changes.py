"""The three methods, and the screen that needs no VM."""

import pytest

from envfarm.authoring.synthesis import baseline, editing
from envfarm.authoring.synthesis.assembly import broken_task, intact_task
from envfarm.authoring.synthesis.candidates import Candidate, Draft, Method, Rejection
from envfarm.authoring.synthesis.functions import functions_in
from envfarm.authoring.synthesis.lab import Probe
from envfarm.authoring.synthesis.operators import OPERATORS
from envfarm.authoring.synthesis.project import Project
from envfarm.authoring.synthesis.reverting import reverted
from envfarm.authoring.synthesis.screening import Screen, line_up
from support import write_files
from synthesis.sample import BEFORE_THE_FIX, FILES, NUMBERS, commit, git, make_checkout

PATH = "src/odds/numbers.py"
EVERY_LINE = range(1000)
SLIPS = {
    "boundary": ("return a < b", "return a <= b"),
    "comparison": ("return a not in b", "return a in b"),
    "arithmetic": ("a += b", "a -= b"),
    "and-or": ("return a and b", "return a or b"),
    "drop-operand": ("return (a + b) * c", "return (a + b)"),
    "swap-operands": ("return a - b", "return b - a"),
    "drop-negation": ("return not a", "return a"),
    "off-by-one": ("return a[0]", "return a[1]"),
    "true-false": ("return g(on=True)", "return g(on=False)"),
    "wrong-call": ("return a.lstrip()", "return a.rstrip()"),
    "swap-arguments": ("return g(a, b, c=1)", "return g(b, a, c=1)"),
    "drop-argument": ("return g(a, key=b)", "return g(a)"),
    "drop-call": ("return list(a)", "return a"),
    "swap-branches": ("return a if b else c", "return c if b else a"),
    "break-continue": ("for x in a:\n        break", "for x in a:\n        continue"),
    "drop-filter": ("return [x for x in a if x]", "return [x for x in a]"),
    "drop-bound": ("return a[b:c]", "return a[b:]"),
    "drop-statement": ("a.sort()\n    return a", "return a"),
    "drop-case": ("if a:\n        return b\n    return c", "return c"),
}


def planted(source, covered=EVERY_LINE, seed=0):
    (function,) = functions_in("m.py", source)
    return [draft.make() for draft in editing.planted(function, source, covered, seed)]


@pytest.mark.parametrize("operator", OPERATORS)
def test_each_operator_plants_its_slip_and_keeps_every_other_byte(operator):
    right, wrong = (
        f"\ufeff# café\ndef f(a,  b, c):  # odd\n    {body}\n".replace("\n", "\r\n").encode()
        for body in SLIPS[operator]
    )
    assert wrong in [c.files["m.py"] for c in planted(right) if c.tags == (f"operator:{operator}",)]


def test_bugs_go_only_where_tests_run_and_not_into_messages_or_types():
    source = (
        b"def f(a: L[1]):\n    if a:\n        raise E(a + 1)\n    x = a - 7\n    return a * 9\n"
    )
    results = [candidate.files["m.py"] for candidate in planted(source, covered={2, 3, 5})]
    assert any(b"a * 10" in text for text in results)
    assert all(b"L[1]" in text and b"a - 7" in text for text in results)
    assert all(b"E(a + 1)" in text for text in results if b"raise" in text)


def test_a_deleted_body_leaves_the_signature_and_docstring_and_no_comment():
    kept = b'class A:\n    @cached\n    async def f(self, a):\n        """Doc."""\n'
    body = b"        # add them up\n        return sum(x * x for x in a)\n        # the end\n"
    (function,) = functions_in("m.py", kept + body)
    (draft,) = editing.deleted(function, kept + body)
    assert draft.make().files == {"m.py": kept + b"        raise NotImplementedError\n"}


def test_a_fix_is_undone_on_later_code_unless_that_is_in_the_way(tmp_path):
    root = commit(tmp_path, "Start", {"numbers.py": BEFORE_THE_FIX, "test_it.py": ""})
    commit(root, "Fix a bug in clamp", {"numbers.py": NUMBERS})
    commit(root, "Fixed: untested", {"numbers.py": NUMBERS.replace("2 - 1", "2 - 2")})
    git(root, "rm", "numbers.py")
    commit(root, "Move it", {"src/numbers.py": NUMBERS.replace("2 - 1", "2 - 3")})
    blocked, undone = (draft.make() for draft in reverted(Project.read(root)))
    assert blocked.rejection is Rejection.CONFLICT
    assert undone.files == {"src/numbers.py": BEFORE_THE_FIX.replace("2 - 1", "2 - 3").encode()}
    assert [function.name for function in undone.functions] == ["clamp"]


def test_a_fix_outside_any_function_can_still_be_split_by_function(tmp_path):
    root = commit(tmp_path, "Start", {"limits.py": "TOP = 1\n", "test_it.py": ""})
    project = Project.read(commit(root, "Fix the top", {"limits.py": "TOP = 2\n"}))
    intact = intact_task(project, ["python"], tmp_path / "-")
    task = broken_task(intact, project, next(reverted(project)).make(), ["test_it.py"], [], 1)
    assert "function:limits" in task.tags


def measured(copies=None, **tests):
    def test(functions, explores=False):
        return baseline.Test(seconds=0, functions=functions, explores=explores)

    return baseline.Baseline(
        loading=test([]),
        tests={name: test(*fields) for name, fields in tests.items()},
        left_out=0,
        missing=[],
        covered={PATH: list(range(1, 13))},
        copies=copies or {},
    )


def test_the_bound_on_tests_never_drops_one_that_alone_runs_some_line():
    (clamp, *_), near = functions_in(PATH, NUMBERS.encode()), [f"{PATH}:1"]
    tests = {f"far{n}": ([], n < 3) for n in range(50)} | {f"near{n}": (near,) for n in range(4)}
    explorers, suite = {"far0", "far1", "far2"}, measured(**tests)
    assert set(suite.required([clamp], 4)) == explorers | {f"near{n}" for n in range(4)}
    assert len(suite.required([clamp], 20)) == 20
    assert explorers < set(suite.required([clamp], 1))


def test_the_seed_orders_the_candidates_and_methods_take_turns(tmp_path):
    project = Project.read(make_checkout(tmp_path))
    first, again, other = (
        [draft.id for draft in line_up(project, measured(), list(Method), seed)]
        for seed in (0, 0, 1)
    )
    assert first == again != other
    assert sorted(first) == sorted(other)
    assert [name.partition(":")[0] for name in first[:3]] == ["plant", "delete", "revert"]


def screened(root, sources, copies=None):
    project = Project.read(root)
    changed = (project.functions[PATH][1],)
    screen = Screen(project, measured(copies, a=([f"{PATH}:6"],), b=([f"{PATH}:6"],)), 9, [])
    candidates = [Candidate(Method.PLANT, {PATH: text.encode()}, changed) for text in sources]
    drafts = [Draft(str(n), lambda c=candidate: c) for n, candidate in enumerate(candidates)]
    return screen, screen.take(drafts, 9)


def test_the_same_code_or_the_same_failures_in_a_function_are_duplicates(tmp_path):
    conditions = ("start>1", "start  >  1", "start>0", "start>", "start>2", "start>3", "start>4")
    sources = [NUMBERS.replace("start > 0", condition) for condition in conditions]
    screen, trials = screened(write_files(tmp_path, FILES), sources)
    for trial, failing in zip((t for t in trials if t.job), ("a", "a", "ab", ""), strict=True):
        tests = {name: {"passed": name not in failing} for name in "ab"}
        screen.after_running(trial, Probe.model_validate({"tests": tests}))
    assert [trial.outcome.rejection for trial in trials] == [
        *(None, Rejection.SAME_CODE, Rejection.SAME_CODE, Rejection.SYNTAX),
        *(Rejection.SAME_TESTS, None, Rejection.SURVIVED),
    ]


@pytest.mark.parametrize(
    ("extra", "copies"), [({"docs/how.md": NUMBERS}, {}), ({}, {PATH: ["countdown"]})]
)
def test_a_function_with_a_copy_in_reach_is_not_used(tmp_path, extra, copies):
    root = write_files(tmp_path, FILES | extra)
    _, (trial,) = screened(root, [NUMBERS.replace("> 0", "> 1")], copies)
    assert trial.outcome.rejection is Rejection.COPIED
