import pytest

from envfarm.farm import trees
from envfarm.farm.trees import collect_changes, put_tree, watch_workspace
from envfarm.files import DIRECTORY, File
from support import add_task

pytestmark = pytest.mark.vm

LISTING = "find . -printf '%p %y %m %l\\n' | sort; find . -type f | sort | xargs -d '\\n' cksum"
WORKSPACE = {
    "same": "1",
    "edited": "1",
    "gone": "1",
    "old/a": "1",
    "to-folder": "1",
    "to-file/a": "1",
}


async def test_changes_rebuild_the_same_workspace_in_a_fresh_clone(farm):
    task = add_task(workspace=WORKSPACE)
    snapshot = await farm.snapshot(task)
    async with farm.restore(snapshot) as vm:
        await watch_workspace(vm)
        await vm.write("edited", b"2")
        await vm.write("same", b"1")
        await vm.exec(
            "rm -r gone to-folder to-file; mv old new; mkdir -p to-folder/empty; echo >to-file;"
            "ln -s /etc link; echo >run; chmod 750 run; echo >$'\\xff'; seq 300000 >large"
        )
        expected = (await vm.exec(LISTING)).stdout
        await vm.exec("mkdir __pycache__; touch __pycache__/a.pyc b.pyc; mkfifo pipe")
        changes = await collect_changes(vm)
    assert "same" not in changes
    assert (changes["gone"], changes["to-folder/empty"]) == (None, DIRECTORY)
    async with farm.restore(snapshot) as fresh:
        await put_tree(fresh, "/workspace", changes)
        assert (await fresh.exec(LISTING)).stdout == expected


async def test_an_edit_through_a_memory_map_is_seen(vm):
    await put_tree(vm, "/workspace", {"a": File(data=b"1")})
    await watch_workspace(vm)
    edit = "import mmap, os; m = mmap.mmap(os.open('a', os.O_RDWR), 0); m[0] = m[0] + 1"
    await vm.exec(["python3", "-c", edit])
    assert await collect_changes(vm) == {"a": File(data=b"2")}


async def test_a_tree_cannot_write_through_its_own_link(vm):
    tree = {"out": File(kind="symlink", data=b"/etc"), "out/planted": File(data=b"x")}
    await put_tree(vm, "/workspace", tree)
    assert (await vm.exec("ls /etc/planted out/planted")).stdout == b"out/planted\n"


async def test_changes_past_the_limits_are_refused(vm, monkeypatch):
    await watch_workspace(vm)
    await vm.exec("truncate -s 5M a b")
    monkeypatch.setattr(trees, "MAX_CHANGED_BYTES", 2 << 20)
    with pytest.raises(OSError, match="more than 2 MiB changed"):
        await collect_changes(vm)
    monkeypatch.setattr(trees, "MAX_CHANGED_FILES", 1)
    with pytest.raises(OSError, match="more than 1 files changed"):
        await collect_changes(vm)
