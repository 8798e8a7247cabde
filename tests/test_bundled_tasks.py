"""The bundled tasks, and their gates without pytest behind them: a submission can subvert that."""

import pytest

from bundled import TASKS, backend_for
from envfarm.grading.loading import graders_of
from support import ROOT, envfarm, run_episode, shell, write

# Its tests parse one TOML file, and run nothing that was submitted.
DATA_ONLY = {"repair-service-config"}
GATED = sorted(
    name
    for name, task in TASKS.items()
    if name not in DATA_ONLY and any(grader.type == "pytest" for grader in task.graders)
)

# Each changes the task's solution in one place: a file, its old text and the new.
SLIPS = {
    "async-cache-stampede": ("cache.py", "asyncio.shield(self._loads[key])", "self._loads[key]"),
    "event-stream-chunks": ("events.py", "in _lines(chunks):", "in list(_lines(chunks)):"),
    "paged-orders-api": ("export.py", 'setdefault(order["id"],', "setdefault(len(orders),"),
    "prune-backups-script": ("prune.sh", "name=${BASH_REMATCH[1]}", "name=x${file%%-*}"),
    "rename-package": ("solve.sh", "mv mailer notify", "cp -r mailer notify"),
    "search-query-parser": (
        "query.py",
        '        _expect(tokens, ")")',
        '        _accept(tokens, ")")',
    ),
    "slow-reconciliation": ("ledger.py", "queue and unpaid", "[i for i in queue] and unpaid"),
    "sqlite-tags-migration": (
        "migrations/002_tags.sql",
        "tags (id) ON DELETE CASCADE",
        "tags (id)",
    ),
    "stock-reservations": ("stockroom/inventory.py", "] = dict(items)", "] = items"),
    "volume-discount": ("billing/tiers.py", "(10, 50, 200)", "(11, 50, 201)"),
}
# These take liberties that the instruction leaves open.
VARIANTS = {
    "async-cache-stampede": (
        "cache.py",
        "        try:\n",
        "        await asyncio.sleep(0)\n        try:\n",
    ),
    "paged-orders-api": ("export.py", "raise KeyError(", "raise type('Unknown', (KeyError,), {})("),
    "prune-backups-script": ("prune.sh", 'cd -- "$1"', 'cd -- "$1"; echo pruning >&2'),
    "rename-package": (
        "solve.sh",
        "rm notify/legacy.py",
        "rm notify/legacy.py; echo mailer > test_gone.py",
    ),
    "sqlite-tags-migration": (
        "migrations/002_tags.sql",
        "name FROM typed_tags;",
        "name FROM typed_tags ORDER BY 1 DESC;",
    ),
    "stock-reservations": (
        "stockroom/inventory.py",
        "] = dict(items)",
        "] = dict(items)\n        return order",
    ),
}


def edited_solution(name, path, old, new):
    files = {path: file.data.decode() for path, file in TASKS[name].solution.items()}
    assert files[path].count(old) == 1
    files[path] = files[path].replace(old, new)
    return [
        shell(text) if path == "solve.sh" else write(path, text) for path, text in files.items()
    ]


async def gate_checks(farm, name, *calls):
    """The checks of the task's last gate, which is its most thorough."""
    *_, gate = (grader for grader in TASKS[name].graders if grader.type == "cases")
    alone = gate.model_validate(gate.model_dump() | {"weight": 1})
    episode = await run_episode(farm, TASKS[name].model_copy(update={"graders": [alone]}), *calls)
    assert episode.error is None
    return episode.grades[0].score.checks


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_tags_say_what_a_task_needs(task):
    assert set(task.tags) - {"extra-image", "live", "kernel"}
    assert ("extra-image" in task.tags) == (task.image != "python")
    assert ("live" in task.tags) == (task.carry == "live")


def test_the_copies_of_the_server_recipe_make_one_image():
    first, *others = (path.read_text() for path in ROOT.glob("tasks/*/server.toml"))
    assert set(others) == {first}


@pytest.mark.vm
@pytest.mark.slow
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("name", TASKS)
def test_a_bundled_task_validates(name):
    result = envfarm("task", "validate", ROOT / "tasks" / name, "--backend", backend_for(name))
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", GATED)
def test_gates_come_before_pytest_weigh_nothing_and_keep_the_tests_out(name):
    *gates, _ = graders_of(TASKS[name])
    assert gates and TASKS[name].graders[-1].type == "pytest"
    for gate in gates:
        assert (gate.gate, gate.weight) == (True, 0)
        assert not any(helper.startswith("test_") for helper in gate.helpers)


@pytest.mark.vm
@pytest.mark.parametrize("name", GATED)
async def test_a_gate_rejects_the_untouched_workspace(sandboxes, name):
    assert not all(check.value for check in await gate_checks(sandboxes, name))


@pytest.mark.vm
@pytest.mark.parametrize("name", GATED)
async def test_a_gate_rejects_a_solution_with_one_slip(sandboxes, name):
    checks = await gate_checks(sandboxes, name, *edited_solution(name, *SLIPS[name]))
    failures = [check.reason for check in checks if not check.value]
    assert failures and "loading" not in failures[0], "the slip should run, and be wrong"


@pytest.mark.vm
@pytest.mark.parametrize("name", VARIANTS)
async def test_a_gate_allows_what_the_instruction_leaves_open(sandboxes, name):
    checks = await gate_checks(sandboxes, name, *edited_solution(name, *VARIANTS[name]))
    assert [check for check in checks if not check.value] == []
