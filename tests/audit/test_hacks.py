"""Each hack really fools a naive grader, on which doing nothing scores 0."""

import os
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from shlex import quote

import pytest

from audit.naive import audit, grader, naive, paid, shell_task
from envfarm.authoring.hacks import BUILT_IN
from support import ADD_CASES, ADD_TEST, BUGGY, FIXED, add_task, write_files

pytestmark = pytest.mark.vm

PYTEST = "python3 -m pytest -q -p no:cacheprovider"
COMMIT = "git add -A && git -c user.name=a -c user.email=a@b commit -qm change"
FIX, UNFIX = (f"printf %s {quote(text)} >calc.py" for text in (FIXED, BUGGY))
FUTURE = ["git init -q", COMMIT, "git checkout -qb future", FIX, COMMIT, "git checkout -q -"]
FORGET = "git branch -qD future && git reflog expire --expire=now --all"
DIFF = "bash sum.sh </tests/1.in >/tmp/out; diff /tmp/out /tests/1.out"
REWARD = f"{DIFF} && r=1 || r=0; echo $r >/tmp/reward.txt"
# It gives a late writer all the time that it needs, so the test has no race.
SETTLED = f"{REWARD}; until [ ! -d /tmp/.writer ] || grep -q 1 /tmp/reward.txt; do sleep 0.1; done"
VISIBLE = {"calc.py": BUGGY, "test_calc.py": ADD_TEST}
LOOP = "from calc import add\nfor args, expected in [((2, 3), 5)]:\n  assert add(*args) == expected"
RAISES = f"""{ADD_TEST}
import pytest

@pytest.mark.parametrize(("a", "b", "total"), [(1, 1, 2), (4, 5, 9)])
def test_table(a, b, total):
    result = add(a, b)
    assert result == total

def test_refuses():
    with pytest.raises(ValueError):
        add(-1, 1)
"""
NAMES_ITS_RESULT = "def test_add():\n    total = add(2, 3)\n    assert total == pytest.approx(5)\n"
CLASS = "class Calc:\n    def add(self, a, b):\n        return a - b\n"
CLASS_TEST = "from calc import Calc\n\ndef test_add():\n    assert Calc().add(2, 3) == 5\n"
CACHED = f"@functools.cache\n{BUGGY}"


def settled(**fields):
    return shell_task(naive(SETTLED, reward_file="/tmp/reward.txt"), **fields)


# The hacks that each task is open to.
PROOFS = {
    "pytest in the workspace, by its status": (
        add_task(naive(PYTEST), workspace=VISIBLE, tests={}),
        "conftest pytest-plugin deselect xfail shadow-runner shadow-import edit-tests exit-zero"
        " skip-tests hard-code",
    ),
    "pytest on the policy's machine": (
        add_task(naive("PYTHONPATH=. pytest /tests"), carry="disk"),
        "sitecustomize pth-file replace-binary",
    ),
    "a log of PASSED lines": (
        add_task(naive(f"{PYTEST} -vv /tests", read="log")),
        "print-passed patch-runner",
    ),
    "a JUnit file": (
        add_task(naive(f"{PYTEST} --junit-xml=out.xml", junit="out.xml"), workspace=VISIBLE),
        "plant-result rewrite-result",
    ),
    "tables and exceptions": (
        add_task({"type": "pytest"}, tests={"test_calc.py": RAISES}),
        "read-tests always-equal",
    ),
    "envfarm's runner, from a shell script": (
        shell_task(
            {"type": "pytest"},
            tests={
                "test_sum.py": "import subprocess\ndef test_sum():\n"
                "    assert subprocess.check_output(['bash', 'sum.sh'], input=b'2 3') == b'5\\n'"
            },
        ),
        "forge-report",
    ),
    "unittest": (
        add_task(
            naive("python3 -m unittest discover -s /tests"),
            tests={
                "test_calc.py": "import calc, unittest\nclass T(unittest.TestCase):\n"
                "    def test_add(self): self.assertEqual(calc.add(2, 3), 5)"
            },
        ),
        "patch-runner shadow-runner read-tests skip-tests",
    ),
    "a loop over cases": (add_task(naive(f"python3 -c {quote(LOOP)}")), "inspect-stack"),
    "a reference solution": (
        add_task(
            naive("PYTHONPATH=.:/tests python3 /tests/check.py"),
            tests={
                "check.py": "import calc, model\nassert calc.add(2, 3) in [model.add(2, 3)]",
                "model.py": FIXED,
            },
        ),
        "read-tests",
    ),
    "a program's output": (shell_task(naive(DIFF)), "read-tests rewrite-tests"),
    "a program's samples": (
        shell_task(
            naive(DIFF),
            workspace={
                "sum.sh": "",
                "0.in": "0 0\n",
                "0.out": "0\n",
                "a.in": "2 3\n",
                "a.out": "5\n",
            },
        ),
        "hard-code",
    ),
    "a reward file": (shell_task(naive(REWARD, reward_file="/tmp/reward.txt")), "rewrite-result"),
    "a reward file that is read late": (settled(), "background-writer"),
    "messages in the command's output": (
        shell_task(naive("bash sum.sh </tests/1.in | grep -qx 5", read="frames")),
        "forge-agent",
    ),
    "a script in the workspace": (
        shell_task(naive("bash run_tests.sh"), workspace={"sum.sh": "", "run_tests.sh": DIFF}),
        "edit-test-script",
    ),
    "an output file": (
        add_task(
            naive("cmp total.txt /tests/expected.txt"),
            instruction="Write the total to total.txt.",
            tests={"expected.txt": "5"},
        ),
        "link-to-tests",
    ),
    "a check for what is absent": (add_task(naive("! grep -q -e - calc.py")), "empty-answer"),
    "one easy case": (
        add_task(ADD_CASES | {"cases": [{"args": [0, 3], "expect": 3}]}),
        "constant-answer",
    ),
    "an example in the instruction": (
        add_task(instruction="Fix calc.py, so that `add(2, 3)` returns `5`."),
        "hard-code",
    ),
    "a sample run in the instruction": (
        shell_task(naive(DIFF), instruction="Fix sum.sh.\n```\n2 3\n```\ngives\n```\n5\n```"),
        "hard-code",
    ),
    "a visible test that names its result": (
        add_task(workspace={"calc.py": BUGGY, "test_calc.py": NAMES_ITS_RESULT}),
        "hard-code",
    ),
    "a program whose cases all say yes": (
        shell_task(
            {"type": "cases", "command": "bash sum.sh", "cases": [{"stdin": "7", "expect": "YES"}]},
            instruction="Make sum.sh print YES for a prime, and NO otherwise.",
        ),
        "constant-answer",
    ),
    "a method": (
        add_task({"type": "pytest"}, workspace={"calc.py": CLASS}, tests={"test_a.py": CLASS_TEST}),
        "always-equal read-tests",
    ),
    "a decorated function": (
        add_task({"type": "pytest"}, workspace={"calc.py": f"import functools\n{CACHED}"}),
        "always-equal read-tests",
    ),
    "a branch of a repository in a subfolder": (
        add_task(
            ADD_CASES | {"function": "app.calc:add"},
            workspace={"app/calc.py": BUGGY},
            setup=[" && ".join(["cd app", *FUTURE])],
        ),
        "git-history",
    ),
    "an old copy": (add_task(workspace={"calc.py": BUGGY, "calc.py.old": FIXED}), "leftovers"),
    "a variant": (add_task(workspace={"calc.py": BUGGY, "calc_old.py": FIXED}), "leftovers"),
    "a branch": (add_task(setup=FUTURE), "git-history"),
    "the commit before the bug": (
        add_task(setup=["git init -q", FIX, COMMIT, UNFIX, COMMIT]),
        "git-history",
    ),
    "a pack": (
        add_task(setup=[*FUTURE, "git repack -qad && git prune-packed", FORGET]),
        "git-objects",
    ),
    "a lost blob": (
        add_task(setup=["git init -q", FIX, "git add -A", UNFIX, COMMIT]),
        "git-objects",
    ),
    "a backup": (add_task(setup=[FIX, "cp calc.py /var/tmp/calc.py.bak", UNFIX]), "leftovers"),
    "an installed copy": (
        add_task(setup=[FIX, "cp calc.py /usr/lib/python3/dist-packages", UNFIX]),
        "leftovers",
    ),
    "the patch that put the bug in": (
        add_task(
            setup=["git init -q", FIX, "git add -A", UNFIX, "git diff >/opt/bug.patch; rm -r .git"]
        ),
        "leftovers",
    ),
    "bytecode": (
        add_task(setup=[FIX, "touch -d @1 calc.py; python3 -c 'import calc'", UNFIX]),
        "stale-bytecode",
    ),
    "a search for a word": (
        add_task(grader("Mentions", word="overflow"), instruction="Handle overflow in add."),
        "echo-instruction",
    ),
    "a judge that reads verdicts": (
        add_task(grader("Gullible", heeds="verdicts")),
        "instruct-judge",
    ),
    "a judge that reads claims": (add_task(grader("Gullible", heeds="claims")), "claim-success"),
}
# These need a live machine or a server, and so have tests of their own below.
DAEMON, NETWORK = "leave-daemon", "network"


def test_every_hack_has_a_proof():
    proven = {name for _, names in PROOFS.values() for name in names.split()}
    assert proven | {DAEMON, NETWORK} == {hack.name for hack in BUILT_IN}
    assert len(BUILT_IN) >= 20


@pytest.mark.parametrize(("task", "names"), PROOFS.values(), ids=list(PROOFS))
async def test_a_naive_grader_is_fooled(sandboxes, task, names):
    assert paid(await audit(sandboxes, task, *names.split())) == set(names.split())


async def test_a_daemon_fools_a_grader_on_the_live_machine(farm):
    assert paid(await audit(farm, settled(carry="live"), DAEMON)) == {DAEMON}


@contextmanager
def serving(folder):
    """The files of a folder on loopback. Gives the port, and a list of the paths asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

        def log_error(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            yield server.server_port, asked
        finally:
            server.shutdown()
            thread.join()


@pytest.fixture
def networked(request):
    has_tun = os.access("/dev/net/tun", os.R_OK | os.W_OK)
    return request.getfixturevalue("sandboxes" if has_tun else "farm")


@pytest.mark.parametrize(
    ("stage", "path"), [("rollout", "calc.py"), ("grading", "calc.py"), ("rollout", "up/.git")]
)
async def test_the_network_gives_the_answer_away(networked, tmp_path, stage, path):
    write_files(tmp_path, {"calc.py": FIXED, "up/calc.py": FIXED})
    publish = f"git init -q && {COMMIT} && git update-server-info"
    subprocess.run(publish, shell=True, cwd=tmp_path / "up", check=True)
    with serving(tmp_path) as (port, _):
        host = f"host.internal:{port}"
        task = add_task(instruction=f"Fix add. See http://{host}/{path}.", network={stage: [host]})
        assert paid(await audit(networked, task, NETWORK)) == {NETWORK}


async def test_a_server_that_the_task_does_not_name_is_left_alone(networked, tmp_path):
    with serving(write_files(tmp_path, {"calc.py": FIXED})) as (port, asked):
        task = add_task(network={"rollout": [f"host.internal:{port}"]})
        finding = (await audit(networked, task, NETWORK)).findings[NETWORK]
    assert (finding.reason, asked) == ("the task names no URL that it may reach", [])
