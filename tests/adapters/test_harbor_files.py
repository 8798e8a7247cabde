"""The parts of the Harbor environment that need no Harbor."""

import errno
import os
import random
import stat
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envfarm.adapters.harbor_downloads import Download, not_excluded, stays_inside
from envfarm.adapters.harbor_machine import Blueprint, Machine, rules_of
from envfarm.adapters.harbor_uploads import upload_file, upload_folder
from envfarm.errors import FarmError, GuestError, InputError
from support import write_files

ROOM = 8 << 20


@pytest.fixture
async def box(sandboxes):
    async with sandboxes.restore(await sandboxes.snapshot("python")) as vm:
        yield vm


def listing(root):
    def described(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.is_file() and (path.read_bytes(), stat.S_IMODE(path.stat().st_mode))

    return {str(path.relative_to(root)): described(path) for path in root.rglob("*")}


async def take(vm, script, target, room=ROOM, **options):
    assert (await vm.exec(f"mkdir -p /d; cd /d; set -e; {script}")).exit_code == 0
    await (download := Download(vm, room)).folder("/d", target, **options)
    return download.left_out


@pytest.mark.vm
async def test_a_folder_comes_back_as_it_went(box, tmp_path):
    large = random.Random(0).randbytes((3 << 20) + 1)
    files = {"bin/run me": "#!/bin/sh", "deep/large": large, "é\n\udcff": "odd", "empty": ""}
    source = write_files(tmp_path / "source", files)
    (source / "bin/run me").chmod(0o755)
    (source / "deep/large").chmod(0o600)
    (source / "deep/link").symlink_to("../bin/run me")
    (source / "hollow").mkdir()
    await upload_folder(box, source, "/d")
    assert await take(box, "deep/link", tmp_path / "back") == []
    assert listing(tmp_path / "back") == listing(source)


@pytest.mark.vm
async def test_single_files(box, tmp_path):
    write_files(tmp_path, {"a": "text", "secret": "mine"})
    for target in ("/tmp", "/new/", "renamed"):
        await upload_file(box, tmp_path / "a", target)
    assert (await box.exec("cat /tmp/a /new/a renamed")).stdout == b"text" * 3
    (tmp_path / "link").symlink_to("secret")
    await Download(box, ROOM).file("renamed", tmp_path / "link")
    assert [(tmp_path / name).read_text() for name in ("link", "secret")] == ["text", "mine"]
    for source, number in (
        ("/no", errno.ENOENT),
        ("/tmp", errno.EISDIR),
        ("/bin/bash", errno.EFBIG),
    ):
        with pytest.raises(OSError) as failure:
            await Download(box, 1 << 16).file(source, tmp_path / "secret")
        assert failure.value.errno == number and (tmp_path / "secret").read_text() == "mine"
    with pytest.raises(IsADirectoryError):
        await Download(box, ROOM).file("renamed", tmp_path)
    with pytest.raises(FarmError, match="cannot write a download"):
        await Download(box, ROOM).file("renamed", tmp_path / "secret/below")


@pytest.mark.vm
async def test_a_download_stays_inside_its_target(box, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (target := tmp_path / "target").mkdir()
    (target / "sub").symlink_to(outside)
    script = "mkdir sub; echo x >sub/x; chmod 6777 sub/x; mkfifo pipe; ln -s /etc root; ln -s .. up"
    left_out = await take(box, f"{script}; ln -s . here; ln -s here/.. chain", target)
    assert sorted(line.split("'")[1] for line in left_out) == ["chain", "pipe", "root", "up"]
    assert listing(target) == {"here": ".", "sub": False, "sub/x": (b"x\n", 0o755)}
    assert listing(outside) == {}


@pytest.mark.vm
async def test_a_download_is_bounded_and_takes_small_files_first(box, tmp_path):
    script = "truncate -s 1G huge; truncate -s 5M a b; echo 1 >reward; mkdir -p $(seq -s/ 500)"
    left_out = await take(box, script, tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) <= ROOM
    assert (tmp_path / "reward").read_text() == "1\n"
    assert ["download_mib" in line for line in left_out] == [True, True, False]


@pytest.mark.vm
async def test_many_names_cannot_crowd_out_a_reward(box, tmp_path):
    first = ["reward.json", "reward.txt"]
    assert await take(box, "touch $(seq 9); echo 0 >reward.txt", tmp_path, 1 << 15, first=first)
    assert listing(tmp_path) == {"reward.txt": (b"0\n", 0o644)}


def guest_that_lists(name, mode):
    """It has this one name in every folder, and its files never end."""

    async def call(operation, payload=b"", **_):
        status = {"mode": mode if operation == "file_statuses" else stat.S_IFDIR, "size": 5}
        return {"statuses": [status], **status}, name if operation == "file_names" else b"x" * 99

    return SimpleNamespace(link=SimpleNamespace(call=call), absolute=str)


@pytest.mark.parametrize("name", [b"..", b"../out", b"/out", b"a" * 256])
async def test_a_guest_cannot_name_a_path(name, tmp_path):
    with pytest.raises(GuestError):
        await Download(guest_that_lists(name, stat.S_IFREG), ROOM).folder("/", tmp_path / "in")
    assert listing(tmp_path) == {"in": False}


async def test_a_guest_cannot_go_on_for_ever(tmp_path):
    await Download(guest_that_lists(b"file", stat.S_IFREG), ROOM).folder("/", tmp_path)
    assert (tmp_path / "file").read_bytes() == b"xxxxx"
    await Download(guest_that_lists(b"d", stat.S_IFDIR), 3 * 4096).folder("/", tmp_path)
    assert len(list(tmp_path.rglob("d"))) == 3


PATHS = st.lists(st.sampled_from(["..", ".", "", "sub", "a", "b"]), min_size=1, max_size=4)


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(["a", "b", "sub/a", "sub/b"]), PATHS.map("/".join)))
def test_links_that_are_kept_cannot_lead_out_together(tmp_path_factory, links):
    (root := tmp_path_factory.mktemp("links").resolve()).joinpath("sub").mkdir()
    for name, to in links.items():
        if stays_inside(to.encode(), name.count("/")):
            (root / name).symlink_to(to)
    assert all(os.path.realpath(root / name).startswith(str(root)) for name in links)


@pytest.mark.vm
@pytest.mark.parametrize("pattern", ["*.tmp", "cache", "./cache", "sub/cache", "s*/a.tmp", "ub"])
async def test_exclusions_are_those_of_tar(box, tmp_path, pattern):
    script = "mkdir -p cache sub/cache; touch a.tmp b cache/c sub/a.tmp sub/cache/d"
    await take(box, script, tmp_path, wanted=not_excluded([pattern]))
    packed = (await box.exec(f"tar c --exclude='{pattern}' -C /d . | tar t")).stdout.decode()
    assert set(listing(tmp_path)) == {os.path.normpath(name) for name in packed.split()} - {"."}


def test_rules():
    assert rules_of("public", []) == ["*"] and rules_of("no-network", []) == []
    assert rules_of("allowlist", ["localhost", "127.0.0.1", "*.a.org"]) == ["*.a.org"]
    with pytest.raises(InputError, match="allowed_hosts"):
        rules_of("allowlist", ["0.0.0.0/0"])


@pytest.mark.vm
async def test_an_entrypoint_gets_variables_that_are_in_no_snapshot(sandboxes, tmp_path):
    entrypoint = """[sh, -c, 'printenv KEY >seen; exec "$$@"', "-"]"""
    compose = f"services:\n  main:\n    entrypoint: {entrypoint}\n"
    source = write_files(tmp_path / "environment", {"docker-compose.yaml": compose})
    settings = {"docker_image": "envfarm/python", "memory_mb": 512, "storage_mb": 2048}
    blueprint = Blueprint.read(source, settings | {"workdir": "/app"}, {"KEY": "secret"})
    snapshot = await blueprint.snapshot(sandboxes)
    async with sandboxes.restore(snapshot) as vm:
        assert (await vm.exec("printenv KEY; cat /app/seen", cwd="/")).stdout == b""
    machine = Machine(sandboxes, snapshot, blueprint.launch, [], None)
    try:
        async with machine.use() as vm:
            assert await vm.read("/app/seen") == b"secret\n"
    finally:
        await machine.close()
