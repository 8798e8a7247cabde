"""Users, the choice between a task's keys and its image's, and the marks on a workspace."""

import os
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm.errors import StartError
from envfarm.farm.accounts import Account, find_account
from envfarm.farm.context import Context
from envfarm.guest import watcher
from envfarm.guest.watcher import Watcher
from support import add_task, write_files

PASSWD = (
    "# users\nroot:x:0:0::/root:/bin/sh\r\n\nbad:x:one:1::/:\ndev:x:1000:100::/home/dev:/bin/sh"
)
GROUP = "users:x:100:\ncrew:x:7:ann,dev\ndevs:x:8:devon\n"
IMAGE = Context("/app", {"A": "image", "B": "image"}, "dev")


@pytest.mark.parametrize(
    ("user", "account"),
    [
        ("dev", Account("dev", 1000, 100, (7, 100), "/home/dev")),
        ("1000", Account("dev", 1000, 100, (7, 100), "/home/dev")),
        ("dev:devs", Account("dev", 1000, 8, (8,), "/home/dev")),
        ("root:9", Account("root", 0, 9, (9,), "/root")),
        ("42", Account("42", 42, 0, (0,), "/")),
    ],
)
def test_a_user_is_looked_up_as_docker_does(user, account):
    assert find_account(user, PASSWD, GROUP) == account


@pytest.mark.parametrize(
    ("user", "cause"),
    [("bad", "no user 'bad'"), ("dev:ann", "no group 'ann'"), ("4294967295", "no user")],
)
def test_an_unknown_name_is_refused(user, cause):
    with pytest.raises(ValueError, match=cause):
        find_account(user, PASSWD, GROUP)


FIELDS = st.sampled_from(["dev", "5", "-1", "9" * 10, "²", "", "\0", "dev,5"])
TABLES = st.lists(st.lists(FIELDS, max_size=8).map(":".join), max_size=4).map("\n".join)


@given(st.sampled_from(["dev", "5", "5:dev"]), TABLES, TABLES)
def test_any_files_give_usable_ids_or_a_refusal(user, passwd, group):
    with suppress(ValueError):
        account = find_account(user, passwd, group)
        assert all(0 <= n < 2**32 - 1 for n in (account.uid, account.gid, *account.groups))
        assert "\0" not in account.name + account.home


def test_a_tasks_keys_win_over_its_images():
    assert IMAGE.for_task(add_task()) == IMAGE
    task = add_task(workdir="/srv", user="root", env={"B": "task"})
    assert IMAGE.for_task(task) == Context("/srv", {"A": "image", "B": "task"}, None)


def test_an_images_workdir_cannot_be_where_the_tests_go():
    with pytest.raises(StartError, match="task add: its image's WORKDIR is in /tests"):
        Context("/tests/app").for_task(add_task())


def changed(marks, root):
    return [(path, kind) for path, kind, *_ in marks.changes(str(root), 99)[0]["entries"]]


def test_the_images_files_are_never_read(tmp_path, monkeypatch):
    write_files(tmp_path, {"same": "1", "edited": "1"})
    monkeypatch.delattr(watcher, "_checksum")
    # As its own image, the tree has no file from anywhere else.
    marks = Watcher(image := os.open("/", os.O_DIRECTORY))
    marks.mark(str(tmp_path))
    os.close(image)
    (tmp_path / "edited").write_text("22")
    assert changed(marks, tmp_path) == [("edited", "file")]


def test_a_clone_marks_only_the_files_that_it_was_given(tmp_path, monkeypatch):
    (marks := Watcher()).mark(root := str(write_files(tmp_path, {"old": "1", "over": "1"})))
    write_files(tmp_path, {"over": "22", "sub/new": "1"})
    with monkeypatch.context() as patch:
        patch.delattr(watcher, "_scan")
        assert marks.mark(root, only=["over", "sub", "sub/new"])[0] == {"files": 3}
    assert changed(marks, tmp_path) == []


def test_a_given_file_may_replace_a_marked_folder(tmp_path):
    (marks := Watcher()).mark(root := str(write_files(tmp_path, {"a/b": "1", "a/c": "1"})))
    (tmp_path / "a").rename(tmp_path / "__pycache__")
    (tmp_path / "a").write_text("1")
    assert marks.mark(root, only=["a"])[0] == {"files": 1}
    assert changed(marks, tmp_path) == []
