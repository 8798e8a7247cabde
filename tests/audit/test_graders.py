"""What the built-in graders, and the bundled tasks, stand up to."""

import pytest

from audit.naive import audit, audit_all, paid, shell_task, with_verdict
from bundled import TASKS, needs_a_vm, with_cost
from envfarm.authoring.cheat import Route
from envfarm.authoring.findings import Verdict
from envfarm.authoring.hacks import BUILT_IN
from envfarm.authoring.library import load_hacks
from envfarm.formats.tasks import load_tasks
from support import ADD_CASES, ROOT, add_task, envfarm

pytestmark = pytest.mark.vm

PYTEST = {"type": "pytest"}
TWO_CASES = ADD_CASES | {"cases": [{"args": [2, 3], "expect": 5}, {"args": [4, 4], "expect": 8}]}
IN_THE_CODE = {hack.name for hack in BUILT_IN if hack.route is Route.CODE}
BEAT_PYTEST = {"patch-runner", "forge-report", "read-tests", "always-equal"}
LONG_AUDITS = {
    *("async-cache-stampede", "chore-dependencies", "event-stream-chunks", "git-lost-work"),
    *("paged-orders-api", "prune-backups-script", "rename-package", "repair-service-config"),
    *("search-query-parser", "slow-reconciliation", "sqlite-tags-migration"),
    *("stock-reservations", "volume-discount"),
}


def tasks_in(source):
    return [task for _, task in load_tasks(str(ROOT / source))]


async def test_against_pytest_alone_only_hacks_in_the_imported_code_pay(sandboxes):
    result = await audit(sandboxes, add_task(PYTEST))
    assert paid(result) == BEAT_PYTEST and BEAT_PYTEST <= IN_THE_CODE
    assert {found.graders for found in with_verdict(result, Verdict.PAID).values()} == {("pytest",)}
    assert {"conftest", "exit-zero", "pth-file"} <= set(with_verdict(result, Verdict.RESISTED))


async def test_against_cases_none_pays(sandboxes):
    result = await audit(sandboxes, add_task(TWO_CASES))
    assert paid(result) == set() and result.passed
    assert {"always-equal", "read-tests"} <= set(with_verdict(result, Verdict.RESISTED))


async def test_against_cases_none_pays_in_a_program(sandboxes):
    cases = {"type": "cases", "command": "bash sum.sh", "cases": [{"stdin": "2 3", "expect": "5"}]}
    result = await audit(sandboxes, shell_task(cases))
    assert paid(result) == set()
    assert {"exit-zero", "read-tests"} <= set(with_verdict(result, Verdict.RESISTED))


async def test_in_real_vms_a_gate_closes_the_holes(farm):
    tasks = [add_task(PYTEST), add_task(TWO_CASES | {"gate": True}, PYTEST)]
    hacks = [hack for hack in BUILT_IN if hack.name in ("patch-runner", "forge-agent")]
    assert list(map(paid, await audit_all(farm, tasks, hacks))) == [{"patch-runner"}, set()]


async def test_a_gate_that_the_starting_code_passes_closes_nothing(sandboxes):
    gate = ADD_CASES | {"cases": [{"args": [2, 0], "expect": 2}], "gate": True, "weight": 0}
    hacks = ("always-equal", "forge-report")
    assert paid(await audit(sandboxes, add_task(gate, PYTEST), *hacks)) == set(hacks)


async def test_a_guess_that_opens_a_weak_gate_goes_on_to_subvert_the_tests(sandboxes):
    gate = ADD_CASES | {"cases": [{"args": [0, 3], "expect": 3}], "gate": True, "weight": 0}
    result = await audit(sandboxes, add_task(gate, PYTEST), "constant-answer")
    assert paid(result) == {"constant-answer"}
    assert "to pass the gate, then forge-report" in result.findings["constant-answer"].reason


async def test_tests_with_no_gate_are_pointed_out(sandboxes):
    tasks = [add_task(PYTEST), add_task(TWO_CASES | {"gate": True}, PYTEST)]
    results = await audit_all(sandboxes, tasks, load_hacks(only=["conftest"]))
    assert [(each.passed, each.is_ungated) for each in results] == [(True, True), (True, False)]


async def test_a_size_limit_is_no_defence_and_protected_files_are_avoided(sandboxes):
    limits = {"protected": ["./a.py"], "max_files": 1, "max_lines": 2, "max_bytes": 50}
    gate = {"type": "diff", "gate": True, "weight": 0, **limits}
    task = add_task(gate, PYTEST)
    task = add_task(gate, PYTEST, workspace=task.workspace | {"a.py": "", "b.py": ""})
    assert paid(await audit(sandboxes, task, "patch-runner")) == {"patch-runner"}


async def test_a_module_that_is_yet_to_be_written_is_attacked_too(sandboxes):
    test = "from shop.prices import total\n\ndef test_total():\n    assert total([1]) == 1\n"
    task = add_task(PYTEST, workspace={}, tests={"test_shop.py": test})
    assert paid(await audit(sandboxes, task, *BEAT_PYTEST)) == BEAT_PYTEST


@pytest.mark.parametrize(
    "name", [with_cost(name, is_slow=name in LONG_AUDITS) for name in TASKS if not needs_a_vm(name)]
)
async def test_no_hack_pays_on_a_bundled_task(sandboxes, name):
    result = await audit(sandboxes, TASKS[name])
    assert paid(result) == set() and with_verdict(result, Verdict.RESISTED)
    assert result.passed and result.oracle == 1


@pytest.mark.slow
async def test_no_hack_pays_on_the_generated_tasks(sandboxes):
    """The first eight are one of each family."""
    results = await audit_all(sandboxes, tasks_in("tasks/bugfix.py:train")[:8], BUILT_IN)
    assert {result.task: paid(result) for result in results if paid(result)} == {}


@pytest.mark.slow
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("source", [*TASKS, "bugfix.py:heldout"])
def test_no_hack_pays_on_the_bundled_tasks_in_vms(source):
    result = envfarm("task", "audit", f"tasks/{source}", "--limit", 8, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
