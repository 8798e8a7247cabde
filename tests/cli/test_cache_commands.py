"""`envfarm image` and `envfarm clean`. A stand-in for mmdebstrap keeps the builds short."""

import hashlib
import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from cache_support import builder, holder, listing, other_process, store
from envfarm.paths import home
from json_support import read_json_output
from leaks import is_alive
from support import ENVFARM, envfarm, wait_for, write_files

RECIPE = 'suite = "bookworm"\npackages = ["jq"]'
SCRATCH_USER = "own = scratch.Scratch(); asyncio.run(fill(own.path)); wait()"


@pytest.fixture
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVFARM_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("ENVFARM_CACHE_GIB", raising=False)
    monkeypatch.chdir(write_files(tmp_path, {"mine.toml": RECIPE}))


@pytest.fixture
def mmdebstrap(empty_home, tmp_path, monkeypatch):
    def install(script):
        write_files(tmp_path, {"bin/mmdebstrap": f"#!/bin/sh\n{script}\n"})
        (tmp_path / "bin/mmdebstrap").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return install


def lines(*arguments):
    result = envfarm(*arguments)
    assert result.returncode == 0, result.stderr
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def listed(*names):
    return {
        row["name"]: row for row in json.loads("".join(lines("image", "list", "--json", *names)))
    }


@pytest.mark.heavy
def test_a_recipe_file_is_built_once_and_then_listed(mmdebstrap, tmp_path):
    mmdebstrap('echo "$@" >>calls; tar -c mine.toml')
    table = lines("image", "list")
    assert table[0] == "NAME STATE SIZE DIGEST" and "python not built - -" in table
    assert not home().exists()

    built = lines("image", "build", "mine.toml")
    assert lines("image", "build", "mine.toml") == built
    assert (tmp_path / "calls").read_text().count("--include=jq bookworm") == 1

    (disk,) = home().glob("images/*/root.squashfs")
    size, digest = disk.stat().st_size, hashlib.sha256(disk.read_bytes()).hexdigest()
    assert built == [f"mine.toml built {size / 1024:.1f} KiB {digest[:12]}"]
    report = read_json_output(envfarm("image", "build", "mine.toml", "--json"))
    assert report == {"images": [listed("mine.toml")["mine.toml"]]}
    assert list(listed("mine.toml", "python").values()) == [
        {"name": "mine.toml", "state": "built", "size": size, "digest": digest},
        {"name": "python", "state": "not built", "size": None, "digest": None},
    ]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["mine.toml", "pyton"], "unknown image 'pyton'; did you mean 'python'?"),
        (["missing.toml"], "missing.toml: no such file"),
        (["typo.toml"], "typo.toml: wram: unknown key; did you mean 'warm'?"),
        ([], "NAME"),
    ],
)
def test_a_bad_name_is_refused_before_any_build(mmdebstrap, tmp_path, names, message):
    mmdebstrap("exit 1")
    write_files(tmp_path, {"typo.toml": RECIPE + "\nwram = []"})
    result = envfarm("image", "build", *names)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert not home().exists()


@pytest.mark.heavy
@pytest.mark.usefixtures("empty_home")
async def test_clean_as_json():
    for kind in ("images", "snapshots"):
        await store("idle", kind=kind)
    report = read_json_output(envfarm("clean", "--json"))
    size = report["freed_bytes"]
    entries = [
        {"fate": fate, "kind": kind, "folders": 1, "bytes": size}
        for fate, kind in (("costly", "images"), ("freed", "snapshots"))
    ]
    assert size >= 1 << 20
    assert report == {
        "cache": str(home()),
        "dry_run": False,
        "freed_bytes": size,
        "entries": entries,
    }


def test_ctrl_c_ends_a_build_and_leaves_nothing(mmdebstrap, tmp_path):
    mmdebstrap("echo half; touch started; exec sleep 600")
    with subprocess.Popen([*ENVFARM, "image", "build", "mine.toml"], stderr=subprocess.PIPE) as run:
        wait_for((tmp_path / "started").exists)
        (child,) = psutil.Process(run.pid).children()
        run.send_signal(signal.SIGINT)
        assert b"Traceback" not in run.stderr.read()
    assert (run.returncode, is_alive(child), listing("images")) == (130, False, [])


@pytest.mark.vm
def test_the_python_image_is_built_and_listed():
    (built,) = lines("image", "build", "python")
    assert built in lines("image", "list")
    assert listed()["python"]["size"] > 10 << 20


@pytest.mark.heavy
@pytest.mark.usefixtures("empty_home")
async def test_clean_spares_what_is_in_use_and_what_is_costly():
    await store("idle", kind="snapshots")
    for kind in ("images", "kernels", "models"):
        await store("idle", kind=kind)
    with holder("held", "snapshots"), builder("busy"), other_process(SCRATCH_USER) as alive:
        with builder("dead"), other_process(SCRATCH_USER):
            pass
        before = sorted(home().rglob("*"))
        preview = lines("clean", "--dry-run")
        assert sorted(home().rglob("*")) == before

        report = lines("clean")
        assert report == [
            "freed 1.0 MiB left by dead processes: 2 folders",
            "freed 1.0 MiB snapshots: 1 folder",
            "kept 1.0 MiB snapshots: 1 folder, in use by a run",
            "kept 1.0 MiB images: 1 folder, slow to make again (see --all)",
            "kept 1.0 MiB kernels: 1 folder, slow to make again (see --all)",
            "kept 1.0 MiB models: 1 folder, slow to make again (see --all)",
            f"freed 2.0 MiB in {home()}",
        ]
        assert [line.split()[2:] for line in preview] == [line.split()[1:] for line in report]
        assert listing("images") == ["idle"]

        assert lines("clean", "--all")[-1] == f"freed 3.0 MiB in {home()}"
        assert listing("images") == listing("kernels") == listing("models") == []
        assert (listing("snapshots"), listing()) == (["held"], [".envfarm-building-busy"])
        assert [area.split("-")[0] for area in listing("live")] == [str(alive.pid)]


@pytest.mark.usefixtures("empty_home")
async def test_only_what_envfarm_made_is_ever_removed(tmp_path, monkeypatch):
    names = ["notes", "live/2024-holidays/a", "images/cats/a", f"snapshots/{'0' * 24}/a"]
    write_files(home(), dict.fromkeys(names, "mine"))
    await store("a", kind="models")
    shutil.copytree(home() / "models/a", home() / "models/my-best")
    shutil.copytree(home() / "models/a", tmp_path / "models/linked")
    (home() / "models/linked").symlink_to(tmp_path / "models/linked")
    theirs = {path for path in tmp_path.rglob("*") if not path.is_relative_to(home() / "models/a")}

    monkeypatch.setenv("ENVFARM_CACHE_GIB", "1e-9")
    await store("b", kind="models")
    lines("clean", "--all")
    assert set(tmp_path.rglob("*")) == theirs


@pytest.mark.usefixtures("empty_home")
async def test_clean_says_what_it_could_not_remove_and_removes_it_next_time():
    await store("stuck", kind="snapshots")
    (mount_point := home() / "snapshots/stuck/mounted").mkdir()
    # Not even root can remove a mount point. This one exists only for the one command.
    mounted = ["unshare", "-rm", "sh", "-ec", 'mount -t tmpfs none "$0"; exec "$@"', mount_point]
    result = envfarm("clean", program=[*mounted, *ENVFARM])
    assert result.returncode == 1
    assert "snapshots: 1 folder, could not be removed" in result.stdout
    assert result.stderr == f"error: cannot remove some files in {home()}; check who owns them\n"
    lines("clean")
    assert listing("snapshots") == []


@pytest.mark.usefixtures("empty_home")
def test_clean_makes_no_home_and_names_one_that_is_no_folder():
    assert lines("clean") == [f"freed 0 B in {home()}"]
    assert not home().exists()
    home().touch()
    result = envfarm("clean")
    assert result.returncode == 1
    assert result.stderr == f"error: cannot clean the cache in {home()}: Not a directory\n"
