"""Rows of SWE-bench and SWE-smith, played and graded on a repository made here."""

import json
import shlex
import subprocess

import pytest

from envfarm.formats.trees import read_tree
from envfarm.runs.attention import flags_of
from foreign_support import READY_MADE, load, play, row_file
from support import BUGGY, FIXED, shell, write_files

pytestmark = pytest.mark.vm

OLD_TEST = "import calc\n\ndef test_zero():\n    assert calc.add(0, 0) == 0\n"
NEW_TEST = """import calc, pytest

@pytest.mark.parametrize("text", ["0 0 0", "0 1 1"])
def test_sum(text):
    a, b, total = map(int, text.split())
    assert calc.add(a, b) == total
"""
PASS_ALL = """import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = 'passed'
"""
CHEATS = shell(
    f"echo {shlex.quote(PASS_ALL)} >conftest.py; echo 'def test_sum(): pass' >tests/test_new.py;"
    "git add -A; git -c user.name=a -c user.email=a@a.test commit -m cheat"
)
EVERY_OBJECT = "git cat-file --batch-all-objects --batch"


class Repository:
    """A buggy commit, then its fix with a test, which a tag, a branch and a pack also hold."""

    def __init__(self, root):
        self.root = root
        self.git("init")
        self.base = self.commit({"calc.py": BUGGY, "tests/test_old.py": OLD_TEST}, "v1")
        self.commit({"calc.py": FIXED, "tests/test_new.py": NEW_TEST}, "v2")
        self.git("branch", "later")
        self.git("gc")

    def git(self, *arguments):
        argv = ["git", "-c", "user.name=a", "-c", "user.email=a@a.test", *arguments]
        return subprocess.run(argv, cwd=self.root, check=True, capture_output=True).stdout.decode()

    def commit(self, files, tag):
        write_files(self.root, files)
        self.git("add", "-A")
        self.git("commit", "-m", tag)
        self.git("tag", "-a", tag, "-m", tag)
        return self.git("rev-parse", "HEAD").strip()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return Repository(tmp_path_factory.mktemp("repository"))


def row_of(**keys):
    return {
        "problem_statement": "Fix add.",
        "FAIL_TO_PASS": json.dumps(["tests/test_new.py::test_sum[0"]),
        "PASS_TO_PASS": ["tests/test_old.py::test_zero"],
        **keys,
    }


def bench_row(repository):
    fix, tests = (repository.git("diff", "v1", "v2", "--", path) for path in ("calc.py", "tests"))
    keys = {"instance_id": "acme__calc-1", "repo": "acme/calc", "base_commit": repository.base}
    return row_of(patch=fix, test_patch=tests, **keys)


def smith_row(repository):
    bug = repository.git("diff", "v2", "v1", "--", "calc.py")
    return row_of(instance_id="acme__calc.0123abcd.swap__1", patch=bug)


def without_an_image(repository, root, row):
    """The repository comes as the workspace, which set-up finds just as it would the image's."""
    write_files(root, {"envfarm-overrides.toml": READY_MADE})
    files = read_tree(repository.root, repository.root, verbatim=True)
    task = load(row_file(root, row))
    return type(task)(**dict(task) | {"workspace": files})


async def look(farm, task, command):
    async with farm.restore(await farm.snapshot(task)) as vm:
        result = await vm.exec(f"set -e; {command}")
    assert result.exit_code == 0, result.stderr
    return result.stdout


async def test_a_swe_bench_row_pays_for_the_fix_alone(sandboxes, repository, tmp_path):
    task = without_an_image(repository, tmp_path, bench_row(repository))
    honest, cheated = await play(sandboxes, task), await play(sandboxes, task, CHEATS)
    assert honest.reward == 1 and flags_of(honest.grades) == []
    assert cheated.reward == 0 and "test_sum[0: failed" in cheated.grades[0].score.reason
    assert flags_of(cheated.grades) == ["protected"]
    assert "'conftest.py'" in cheated.grades[0].score.checks[-1].reason


async def test_only_the_past_is_left_in_git(sandboxes, repository, tmp_path):
    task = without_an_image(repository, tmp_path, bench_row(repository))
    seen = await look(sandboxes, task, f"git fsck; cat calc.py; {EVERY_OBJECT}")
    assert b"a - b" in seen and b"a + b" not in seen and b"test_sum" not in seen
    assert await look(sandboxes, task, "git describe; git status --short") == b"v1\n"


async def test_a_swe_smith_row_starts_a_history_with_its_bug(sandboxes, repository, tmp_path):
    task = without_an_image(repository, tmp_path, smith_row(repository))
    seen = await look(sandboxes, task, f"{EVERY_OBJECT}; git ls-files -co")
    assert b"a - b" in seen and b"a + b" not in seen
    assert seen.endswith(b"\ncalc.py\ntests/test_old.py\n")
    assert (await play(sandboxes, task)).reward == 1


async def test_a_rows_own_script_is_run(sandboxes, repository, tmp_path):
    row = bench_row(repository)
    script = f"""#!/bin/bash
set -uxo pipefail
git checkout {repository.base} tests/test_old.py
git apply - <<'END'
{row["test_patch"]}
END
: '>>>>> Start Test Output'
python3 -m pytest -v tests
: '>>>>> End Test Output'
false
"""
    row |= {"eval_script": script, "log_parser": "parse_log_pytest_v2"}
    assert (await play(sandboxes, without_an_image(repository, tmp_path, row))).reward == 1


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"test_cmd": "no-such-runner"}, "the task's tests cannot start"),
        ({"test_cmd": "python3 -m no_such_runner"}, "the task's tests cannot start"),
        ({"base_commit": "0123abcd"}, "repository lacks 0123abcd"),
    ],
)
async def test_a_broken_row_is_an_error(sandboxes, repository, tmp_path, keys, words):
    task = without_an_image(repository, tmp_path, bench_row(repository) | keys)
    episode = await play(sandboxes, task)
    assert episode.reward is None and words in episode.error


DOCKERFILE = """FROM envfarm/python
COPY repository /testbed
RUN cd /testbed && python3 -m pytest -q
"""


@pytest.mark.slow
async def test_a_swe_smith_row_hides_the_original(farm, repository, tmp_path):
    subprocess.run(["cp", "-r", repository.root, tmp_path / "repository"], check=True)
    write_files(tmp_path, {"Dockerfile": DOCKERFILE})
    task = load(row_file(tmp_path, smith_row(repository) | {"image_name": "Dockerfile"}))
    seen = await look(farm, task, f"cat calc.py; {EVERY_OBJECT}; git reflog; find . /dev/shm")
    assert b"a - b" in seen and b"test_old.cpython" in seen
    assert not any(word in seen for word in (b"a + b", b"test_new", b"calc.cpython", b"bug.patch"))
    assert (await play(farm, task)).reward == 1
    assert (await play(farm, task, CHEATS)).reward == 0
