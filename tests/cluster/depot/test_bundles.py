"""Folders through a store, and what becomes of them when the store misbehaves."""

import asyncio
import os
import random
import tempfile
import tracemalloc
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st

from deltas import servers
from envfarm.cluster.depot import bundle, credentials
from envfarm.cluster.depot.depot import check_store
from envfarm.cluster.depot.manifest import Manifest, decode, encode, sha256
from envfarm.cluster.depot.parts import content_hash
from envfarm.cluster.depot.store import Store, StoreFault
from envfarm.errors import InputError
from support import ROOT

QUICK = (0.001,) * 3


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "the store"), QUICK)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "PART_BYTES", 1 << 14)
    (folder := tmp_path / "folder").mkdir()
    (folder / "data").write_bytes(random.Random(0).randbytes(100_000))
    return folder


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


async def fetched(store, name, beside):
    copy = Path(tempfile.mkdtemp(dir=beside))
    await bundle.download(store, name, await bundle.look_up(store, name), copy)
    return copy


CONTENT = st.lists(st.binary(max_size=50) | st.integers(0, 9000).map(bytes), max_size=4)
NAMES = st.sampled_from(["a", "b c", "d/é", "d/e/f", ".hidden", "z"])


@settings(max_examples=25)
@given(st.dictionaries(NAMES, CONTENT.map(b"".join)), st.integers(1000, 10_000))
async def test_any_folder_comes_back_the_same(files, part_bytes):
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        patch.setattr(bundle, "PART_BYTES", part_bytes)
        (folder := Path(root, "folder")).mkdir()
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        await bundle.upload(store := Store(f"{root}/store"), "x", folder)
        assert files_in(copy := await fetched(store, "x", root)) == files
        assert content_hash(copy) == content_hash(folder)


async def test_holes_stay_holes_and_memory_stays_flat(store, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "PART_BYTES", 1 << 18)
    (folder := tmp_path / "folder").mkdir()
    (folder / "a-script").write_text("odd size")
    (folder / "a-script").chmod(0o755)
    with (folder / "disk").open("wb") as disk:
        disk.write(b"some text " * (2 << 20))
        disk.seek(1 << 40)
        disk.write(b"end")
    tracemalloc.start()
    manifest = await bundle.upload(store, "x", folder)
    copy = await fetched(store, "x", tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 << 20 and manifest.stored_bytes < 1 << 20
    assert (copy / "disk").stat().st_size == (1 << 40) + 3
    assert (copy / "disk").stat().st_blocks <= (folder / "disk").stat().st_blocks + 64
    assert os.access(copy / "a-script", os.X_OK)
    with (copy / "disk").open("rb") as disk:
        assert disk.read(20 << 20) == b"some text " * (2 << 20)
        assert os.pread(disk.fileno(), 9, (1 << 40) - 1) == b"\0end"


async def test_links_are_followed_as_in_a_model_from_the_hub(store, folder, tmp_path):
    (model := tmp_path / "model").mkdir()
    (model / "weights").symlink_to(folder / "data")
    (model / "loop").symlink_to(model)
    (model / ".git").mkdir()
    (model / ".git/HEAD").touch()
    await bundle.upload(store, "x", model)
    assert files_in(await fetched(store, "x", tmp_path)) == {"weights": files_in(folder)["data"]}


@pytest.mark.parametrize(
    "harm",
    [
        Path.unlink,
        lambda part: os.truncate(part, 100),
        lambda part: part.write_bytes(part.read_bytes()[:-1] + b"?"),
    ],
)
async def test_a_damaged_part_is_never_used(store, folder, tmp_path, harm):
    await bundle.upload(store, "x", folder)
    harm(min(Path(store.url).rglob("*.zst")))
    with pytest.raises(bundle.Damaged, match=r"x in the store .* is damaged: part \d"):
        await fetched(store, "x", tmp_path)


async def test_a_damaged_manifest_counts_as_none(store, folder):
    data = encode(manifest := await bundle.upload(store, "x", folder))
    assert decode(Manifest, data) == manifest
    for at in range(len(data)):
        assert decode(Manifest, data[:at]) is None
        assert decode(Manifest, data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]) is None
    for path in (b"../data", b"/data"):
        body = data.partition(b"\n")[2].replace(b'"data"', b'"%s"' % path)
        assert decode(Manifest, b"%s\n%s" % (sha256(body).encode(), body)) is None


async def test_an_interrupted_upload_is_not_there(store, folder, tmp_path, monkeypatch):
    put, began = store.put, asyncio.Event()

    async def stall(name, data):
        await put(name, data)
        began.set()
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(store, "put", stall)
        upload = asyncio.create_task(bundle.upload(store, "x", folder))
        await began.wait()
        upload.cancel()
        await asyncio.wait([upload])
    assert list(Path(store.url).rglob("*.zst")) and await bundle.look_up(store, "x") is None
    await bundle.upload(store, "x", folder)
    assert files_in(await fetched(store, "x", tmp_path)) == files_in(folder)


async def test_rival_uploads_and_their_readers_never_mix(store, folder, tmp_path):
    (rival := tmp_path / "rival").mkdir()
    (rival / "data").write_bytes(random.Random(1).randbytes(100_000))

    async def send_and_fetch(source):
        await bundle.upload(store, "x", source)
        return files_in(await fetched(store, "x", tmp_path))

    copies = await asyncio.gather(*map(send_and_fetch, [folder, rival] * 4))
    assert all(copy in (files_in(folder), files_in(rival)) for copy in copies)


async def test_cut_connections_and_garbled_replies_are_tried_again(folder, tmp_path, monkeypatch):
    with servers.sftp(tmp_path / "served", monkeypatch) as server:
        store = Store(server.url, QUICK)
        server.cuts["write"] = 2
        manifest = await bundle.upload(store, "x", folder)
        server.cuts["read"], server.garbles = 1, 2
        (copy := tmp_path / "copy").mkdir()
        await bundle.download(store, "x", manifest, copy)
        assert files_in(copy) == files_in(folder)
        assert (server.cuts, server.garbles) == ({"read": 0, "write": 0}, 0)
        server.stop()
        with pytest.raises(StoreFault, match=f"the store {server.url} failed"):
            await store.get("x/manifest")


async def test_a_folder_of_too_many_files_is_bad_input(store, folder, monkeypatch):
    monkeypatch.setattr("envfarm.cluster.depot.manifest.MOST_FILES", 1)
    (folder / "one more").touch()
    with pytest.raises(InputError, match="folder has over 1 files"):
        await bundle.upload(store, "x", folder)


async def test_a_bundle_of_the_first_layout_still_opens(tmp_path):
    copy = await fetched(Store(str(ROOT / "tests/stored/store-1")), "folders/sample", tmp_path)
    assert files_in(copy) == {"config.json": b"{}\n", "in/sparse": bytes(20 << 20) + b"end"}


@pytest.mark.parametrize(
    ("url", "cause"),
    [("{tmp}/a-file/store", "Not a directory"), ("s4://bucket", ".*not known: s4")],
)
async def test_a_bad_store_is_bad_input(tmp_path, monkeypatch, url, cause):
    monkeypatch.setattr("envfarm.cluster.depot.depot._QUICK_WAITS", ())
    (tmp_path / "a-file").touch()
    with pytest.raises(InputError, match=f"^cluster.store: the store .* failed: {cause}"):
        await check_store(url.format(tmp=tmp_path))


async def test_a_relative_store_means_the_same_on_every_node(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert await check_store("my store/") == str(tmp_path / "my store")
    assert (tmp_path / "my store/v1").is_dir() and not files_in(tmp_path)


async def test_a_refusal_does_not_show_a_key(monkeypatch):
    def refuse(*_):
        raise PermissionError("neither first-secret nor second-secret will do")

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "first-secret")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"client_kwargs": {"token": "second-secret"}})
    monkeypatch.setattr(MemoryFileSystem, "cat_file", refuse)
    with pytest.raises(StoreFault, match=r"neither \*\*\* nor \*\*\* will do"):
        await Store("memory://x", ()).get("y")


def test_a_node_takes_only_the_login_that_it_lacks(monkeypatch):
    login = {"AWS_ACCESS_KEY_ID": "id", "AWS_SESSION_TOKEN": "token", "AWS_REGION": "north"}
    monkeypatch.setattr(os, "environ", login | {"AWS_PROFILE": "mine", "OPENAI_API_KEY": "other"})
    monkeypatch.setattr(fsspec.config, "conf", {"s3": {"anon": False}, "sftp": {"password": "p"}})
    assert credentials.gather([None, "/a/folder"]) == []
    given = credentials.gather(["s3://bucket"])
    for own, taken in [({}, login), ({"AWS_ACCESS_KEY_ID": "own"}, {"AWS_REGION": "north"})]:
        monkeypatch.setattr(os, "environ", dict(own))
        monkeypatch.setattr(fsspec.config, "conf", {})
        credentials.adopt(given)
        assert os.environ == own | taken | {"FSSPEC_S3": '{"anon": false}'}
        assert fsspec.config.conf == {"s3": {"anon": False}}
