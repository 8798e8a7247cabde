import pytest

from envfarm.files import DIRECTORY, File
from envfarm.testing import grade
from envfarm_graders.diff import Diff
from support import FIXED, add_task, run_episode, shell, write

WORKSPACE = {"a.py": "1\n2\n3\n", "tests/test_a.py": "x\n", "deps.lock": "y\n"}
GUARD = Diff(protected=["tests/", "!test_new*.py", "*.lock", "./setup.py", "/workspace/ci/**"])


@pytest.mark.parametrize(
    ("submission", "value"),
    [
        ({"a.py": "", "deep/setup.py": "", "tests/test_new.py": ""}, 1),
        ({"tests/test_a.py": "x\n", "tests": DIRECTORY}, 1),
        ({"tests/test_a.py": "pass\n"}, 0),
        ({"tests/test_a.py": None, "moved.py": "x\n"}, 0),
        ({"tests/conftest.py": ""}, 0),
        ({"deps.lock": File(data=b"y\n", mode=0o755)}, 0),
        ({"setup.py": ""}, 0),
        ({"ci/\udcff\n": b"\0"}, 0),
        ({"a\nb/tests/conftest.py": ""}, 0),
        ({"tests/test_new.py\n": ""}, 0),
        ({"ci": File(kind="symlink", data=b"elsewhere")}, 0),
    ],
)
def test_any_change_to_a_protected_path_scores_0(submission, value):
    assert grade(GUARD, submission, workspace=WORKSPACE).value == value


@pytest.mark.parametrize(
    ("key", "submission", "size"),
    [
        ("max_lines", {"a.py": "1\ntwo\n3\n", "deps.lock": None}, 3),
        ("max_lines", {"b.py": "\0\n" + "x\n" * 9}, 10),
        ("max_lines", {"a.py": "1\n2\n3\n" + "x\n" * 30_000}, 30_000),
        ("max_files", {"a.py": None, "b/c.py": "", "b": DIRECTORY, ".git/index": "DIRC\0"}, 2),
        ("max_bytes", {"a.py": "12345", "b": b"\0\0", "deps.lock": None}, 7),
    ],
)
def test_a_size_may_reach_its_limit_but_not_pass_it(key, submission, size):
    within, over = (
        grade(Diff(**{key: n}), submission, workspace=WORKSPACE) for n in (size, size - 1)
    )
    assert (within.value, over.value) == (1, 0)
    assert f"{size}, over the limit of {size - 1}" in over.reason


@pytest.mark.parametrize("path", [".git/code.py", ".git/HEAD", "a/.git/objects/ab/code.py"])
def test_code_cannot_hide_in_gits_folder(path):
    for rule in ({"max_files": 0}, {"max_lines": 0}, {"protected": ["*", "!a.py"]}):
        assert grade(Diff(**rule), {path: "import os\n"}).value == 0


@pytest.mark.vm
async def test_what_git_itself_writes_costs_nothing(sandboxes):
    git = "git -c user.name=a -c user.email=a@b"
    rule = {"type": "diff", "protected": ["*", "!calc.py"], "max_files": 1, "max_lines": 2}
    task = add_task(rule, setup=[f"git init -q && git add -A && {git} commit -qm start"])
    work = f"git checkout -qb fix && {git} commit -qam fix && {git} tag -m a v1 && git gc -q"
    episode = await run_episode(sandboxes, task, write("calc.py", FIXED), shell(work))
    assert ".git/packed-refs" in episode.submission
    assert episode.reward == 1, episode.grades[0].score.reason
