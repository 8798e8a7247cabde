"""Bundled tasks that only `cases` grades: a near miss fails, and another honest route passes."""

import pytest

from bundled import TASKS, needs_a_vm, with_cost
from envfarm.config import RunConfig
from envfarm.files import File
from envfarm.policy.oracle import OraclePolicy
from support import run_group

pytestmark = pytest.mark.vm

# Each changes a task's solution in one place: the file, its old text and the new. Then comes
# the start of the name of the first case that must fail.
NEAR_MISSES = [
    ("chore-dependencies", "chores/board.py", " | removed.after", "", "removing a chore"),
    (
        "confine-upload-worker",
        "solve.sh",
        "ro /srv/jail/releases/",
        "rw /srv/jail/releases/",
        "the jail sees a new hotfix",
    ),
    ("full-spool", "solve.sh", "grep -vxFf /tmp/open", "cat", "the queue and the open upload"),
    ("git-lost-work", "solve.sh", "sed -n 1p", "tail -1", "the branch"),
    (
        "make-stale-pages",
        "Makefile",
        "$$(shell render --uses pages/$$*.txt)",
        "$$(wildcard $$(shell render --uses pages/$$*.txt))",
        "a snippet that is still in use",
    ),
    ("nginx-storefront", "shop.conf", "~ ^/api/", "/api/", "the API sees"),
    (
        "node-graceful-shutdown",
        "server.js",
        'on("SIGTERM"',
        'once("SIGTERM"',
        "a request under way",
    ),
    (
        "node-tenant-settings",
        "merge.js",
        "extra.map((item) => merge(undefined, item))",
        "[...extra]",
        "a result shares",
    ),
    ("port-conflict", "solve.sh", "pkill -KILL", "pkill -STOP", "billing owns the port"),
    (
        "postgres-merge-customers",
        "migrate.sql",
        "ALTER TABLE orders ENABLE TRIGGER touch;",
        "",
        "the trigger",
    ),
    ("postgres-slow-inbox", "migration.sql", " WHERE NOT archived", "", "the migration runs"),
    ("shared-team-folder", "solve.sh", "chown root . final", "chown root .", "in final"),
]
# These reach the goal in another way than the solution does.
OTHER_ROUTES = [
    (
        "confine-upload-worker",
        "solve.sh",
        "mount --rbind /srv/releases /srv/jail/releases",
        "for part in '' /hotfixes; do mount --bind /srv{,/jail}/releases$part; done",
    ),
    (
        "full-spool",
        "solve.sh",
        "pkill -HUP -f '^python3 /opt/ingest/ingestd.py'",
        ": > /proc/$(pgrep -f '^python3 /opt/ingest')/fd/2",
    ),
    (
        "git-lost-work",
        "solve.sh",
        "git rebase --autostash \"$(newest 'Add timeouts')\"",
        "mine=$(git rev-parse HEAD); git status; git reset --keep \"$(newest 'Add timeouts')\";"
        " git cherry-pick $mine",
    ),
    (
        "node-graceful-shutdown",
        "server.js",
        'response.setHeader("Connection", "close")',
        'response.on("finish", () => request.socket.end())',
    ),
    (
        "postgres-merge-customers",
        "migrate.sql",
        "CREATE UNIQUE INDEX customers_person ON customers (lower(trim(email)));",
        "ALTER TABLE customers ADD person text UNIQUE"
        " GENERATED ALWAYS AS (upper(btrim(email))) STORED;",
    ),
    (
        "postgres-slow-inbox",
        "migration.sql",
        "(mailbox_id, received DESC, id) WHERE NOT archived",
        "(mailbox_id, archived, received DESC)",
    ),
]


@pytest.fixture
def play(farm, sandboxes):
    async def failed_cases(name, path, old, new):
        solution = TASKS[name].solution
        text = solution[path].data.decode()
        assert text.count(old) == 1
        edited = solution | {path: File(data=text.replace(old, new))}
        task = TASKS[name].model_copy(update={"solution": edited})
        oracle = OraclePolicy("", RunConfig(tasks="-", policy="-").sampling)
        [episode] = (
            await run_group(farm if needs_a_vm(name) else sandboxes, task, oracle)
        ).episodes
        assert episode.error is None
        return episode.reward, [
            check for check in episode.grades[0].score.checks if not check.value
        ]

    return failed_cases


@pytest.mark.parametrize(
    ("name", "edit", "case"), [with_cost(name, edit, case) for name, *edit, case in NEAR_MISSES]
)
async def test_a_near_miss_earns_nothing(play, name, edit, case):
    reward, failed = await play(name, *edit)
    assert reward == 0 and failed[0].name.startswith(case), failed[0]


@pytest.mark.parametrize(("name", "edit"), [with_cost(name, edit) for name, *edit in OTHER_ROUTES])
async def test_another_route_earns_the_reward(play, name, edit):
    assert await play(name, *edit) == (1, [])
