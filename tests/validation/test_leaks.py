"""Hidden files and git history, looked for on real machines."""

import subprocess

import pytest

from envfarm.authoring.validation import Validator, Verdict, disk
from envfarm.authoring.validation.leaks import LeakFinder
from envfarm.farm.link import Link
from envfarm.files import DIRECTORY, File
from support import write_files
from validation.parts import BROKEN, CHECK, CONFIG, SOLVED, kinds, shared_finder, shell_task

pytestmark = pytest.mark.vm

GIT = 'git() { command git -c user.name=a -c user.email=a@a -c gc.auto=0 "$@"; }; '
START = "git init -qb main; git add .; git commit -qm start"
LATER = "echo more > notes; git add .; git commit -qm later"
AT_2001 = "GIT_COMMITTER_DATE='2001-01-01T00:00:00Z'"


@pytest.fixture
def finder(sandboxes):
    return shared_finder(sandboxes)


async def search(finder, task, solved=None):
    await finder.check(task, solved or {}, verdict := Verdict(task.name))
    return verdict


def having(files, **fields):
    return shell_task(workspace={"add.sh": BROKEN, **files}, **fields)


def in_repository(folder, script, **fields):
    """A task whose workspace ships the repository that the script makes."""
    write_files(folder, {"add.sh": BROKEN})
    environment = {"PATH": "/usr/bin:/bin", "SOLVED": SOLVED, "CHECK": CHECK}
    subprocess.run(["bash", "-ec", GIT + script], cwd=folder, env=environment, check=True)
    files = (p for p in folder.rglob("*") if p.is_file() and p.parent.name != "hooks")
    tree = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    return shell_task(workspace={".git/refs": DIRECTORY} | tree, **fields)


@pytest.mark.parametrize(
    ("path", "content", "secret"),
    [
        ("docs/é x.txt", CHECK, "tests/check.sh"),
        ("add.sh.orig", SOLVED, "solution/add.sh"),
        ("check.sh", "\ufeff" + CHECK.replace("\n", "\r\n"), "tests/check.sh"),
    ],
)
async def test_a_copy_in_the_workspace_is_found_under_any_name(finder, path, content, secret):
    [fault] = (await search(finder, having({path: content}))).faults
    assert (fault.kind, fault.output) == ("leak", f"/workspace/{path} is {secret}")


@pytest.mark.parametrize(
    "task",
    [
        having({"check.sh": CHECK}, visible=["check.sh"]),
        having({"t/check.sh": CHECK}, visible=["/workspace/t/"]),
        having({"lib.sh": SOLVED}, solution={"lib.sh": SOLVED}),
        having({"a": "# empty\nok\n"}, tests={"expected": "# empty\nok\n"}),
        having({"conftest.py": CHECK}, tests={"conftest.py": CHECK}),
        having({"a.sh": CHECK}, graders=[{"type": "pytest", "pass_to_pass": ["check.sh::a"]}]),
        having({"a.sh": CHECK.replace("5", "6")}),
    ],
    ids=["visible", "absolute", "unchanged", "tiny", "boilerplate", "passing", "same size"],
)
async def test_what_gives_nothing_away_is_no_leak(finder, task):
    assert await search(finder, task) == Verdict("add")


async def test_what_set_up_leaves_outside_the_workspace_is_found(finder):
    setup = ["mv copy /opt/.kept", "mkdir /solution; echo x > /solution/any"]
    verdict = await search(finder, having({"copy": CHECK}, setup=setup))
    outputs = [fault.output for fault in verdict.faults]
    assert outputs == ["/opt/.kept is tests/check.sh", "/solution/any"]


async def test_a_copy_of_the_settings_gives_the_cases_away(finder):
    cases = {"type": "cases", "command": "sh add.sh 2 3", "cases": [{"expect": "5"}]}
    files = {f"{n}/task.toml": f"[[graders]]\ncases = [{{ expect = '{n}' }}]" for n in (5, 6)}
    [fault] = (await search(finder, having(files, graders=[cases]))).faults
    assert fault.output == "/workspace/5/task.toml"


async def test_the_file_that_a_script_fixes_is_hidden_but_one_that_it_moves_is_not(finder):
    task = having({"old/add.sh": SOLVED}, solution={"solve.sh": "true"})
    assert kinds(await search(finder, task, {"add.sh": File(data=SOLVED)})) == ["leak"]
    assert (await search(finder, task, {"new/add.sh": File(data=SOLVED)})).passed


@pytest.mark.parametrize(
    ("script", "found"),
    [
        (f"{START}; git switch -qc next; {LATER}; git switch -q main", "not an ancestor"),
        (f"{START}; {LATER}; git tag v2; git reset -q --hard @~; git gc -q", "not an ancestor"),
        (f"{START}; {LATER}; git reset -q --hard @~; rm -r .git/logs", "not an ancestor"),
        (f"{START}; echo >> add.sh; git stash -q", "2 commits that are not ancestors"),
        (f'{START}; printf %s "$CHECK" | git hash-object -w --stdin', "tests/check.sh"),
        (f'printf %s "$SOLVED" > a; {START}; git rm -q a; {LATER}', "solution/add.sh"),
        (
            'git init -qb main --object-format=sha256; printf %s "$CHECK" >a; git add a; rm a',
            "tests/check.sh",
        ),
    ],
    ids=["branch", "packed tag", "dangling", "stash", "blob", "the past", "sha256"],
)
async def test_history_that_gives_the_answer_away_is_found(finder, tmp_path, script, found):
    [fault] = (await search(finder, in_repository(tmp_path, script))).faults
    assert fault.kind == "history" and found in fault.message


@pytest.mark.parametrize(
    ("script", "visible"),
    [
        (f"{START}; {LATER}; git tag v1 @~", []),
        (
            f"{START}; git switch -qd; {AT_2001} git commit -qm fix --allow-empty; git tag v1;"
            f" git switch -q main; {LATER}",
            [],
        ),
        (f"{START}; {LATER}; git reset -q --hard @~", [".git"]),
        (f'printf %s "$CHECK" > check.sh; {START}', ["check.sh"]),
    ],
    ids=["ancestors", "an earlier release", "a recovery task", "a visible test"],
)
async def test_other_history_is_allowed(finder, tmp_path, script, visible):
    assert await search(finder, in_repository(tmp_path, script, visible=visible)) == Verdict("add")


async def test_a_clone_elsewhere_is_judged_by_the_workspaces_head_even_with_no_git(finder):
    strangers = f"mkdir /opt/tool; cd /opt/tool; touch a; {START}; {LATER}; git reset -q @~"
    setup = [
        f"{GIT}{START}; git clone -q . /opt/copy; cd /opt/copy; {LATER}; {strangers}",
        "rm /usr/bin/git /usr/bin/dash /usr/bin/python3*",
    ]
    verdict = await search(finder, shell_task(setup=setup))
    [fault] = verdict.faults
    assert fault.message.startswith("/opt/copy/.git holds a commit") and not verdict.unchecked


async def test_a_check_that_cannot_run_is_said(sandboxes, finder, monkeypatch):
    damaged = having({".git/HEAD": "rubbish", ".git/objects/aa/bb": "rubbish"})
    [gap] = (await search(finder, damaged)).unchecked
    assert gap.startswith("the git repository /workspace/.git could not be read: fatal")
    monkeypatch.setattr(disk, "MAX_FILES", 100)
    [gap] = (await search(LeakFinder(sandboxes), shell_task())).unchecked
    assert gap.endswith("over 100 files")


async def test_an_image_is_listed_once_and_nothing_hidden_enters_a_vm(sandboxes, monkeypatch):
    sent, send = [], Link._send

    async def recording(link, header, payload=b""):
        sent.append((header, payload))
        return await send(link, header, payload)

    monkeypatch.setattr(Link, "_send", recording)
    finder = LeakFinder(sandboxes)
    for name in "ab":
        assert (await search(finder, having({name: name}))).passed
    roots = [payload for header, payload in sent if header["op"] == "inventory"]
    assert roots == [b"/", b"/workspace", b"/workspace"]
    assert "$result" not in repr(sent) and "$1 + $2" not in repr(sent)


async def test_a_real_vm_is_searched_too(farm):
    [fault] = (await search(LeakFinder(farm), having({"copy": CHECK}))).faults
    assert fault.output == "/workspace/copy is tests/check.sh"


@pytest.mark.slow
async def test_in_a_real_vm_only_what_the_tasks_user_can_read_is_a_leak(farm):
    setup = ["mv open /opt/open", "install -m 600 shut /opt/shut; rm shut"]
    task = having({"open": CHECK, "shut": SOLVED}, setup=setup, user="nobody")
    [fault] = (await Validator(farm, CONFIG, repeats=1).check(task)).faults
    assert fault.output == "/opt/open is tests/check.sh"
