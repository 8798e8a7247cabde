"""Archives, and a real registry on loopback. No test here names any other registry."""

import socket
import subprocess

import pytest

from envfarm import FarmError
from envfarm.farm.images import get_image, pulling
from image_support import NET_RAW, docker_save, dockerfile, listing, permitted_capabilities, text_in
from support import wait_for, write_files

pytestmark = pytest.mark.heavy


@pytest.fixture
def saved(empty_home, busybox, tmp_path):
    return docker_save(tmp_path / "saved.tar", busybox)


@pytest.fixture
def registry(programs, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = f"""
version: 0.1
storage: {{filesystem: {{rootdirectory: {tmp_path}/registry}}}}
http: {{addr: "127.0.0.1:{port}"}}
"""
    write_files(tmp_path, {"registry.yml": config})
    argv = [programs.path / "docker-registry", "serve", tmp_path / "registry.yml"]
    with (tmp_path / "registry.log").open("wb") as log:
        server = subprocess.Popen(argv, stdout=log, stderr=log)
    try:
        wait_for(lambda: b"listening on" in (tmp_path / "registry.log").read_bytes())
        yield f"127.0.0.1:{port}", server
    finally:
        server.kill()
        server.wait()


def copy(saved, target):
    options = ("--quiet", "--dest-tls-verify=false")
    subprocess.run(["skopeo", "copy", *options, f"docker-archive:{saved}", target], check=True)
    return target


def assert_is_the_saved_image(image):
    assert image.env == {"PATH": "/bin", "PRICE": "$5 a=b"}
    assert (image.workdir, image.user) == ("/srv", "1000:1001")
    found = listing(image)
    assert found["/srv/own"] == found["/srv/twin"] == "-rw------- 1000/1001"
    assert (found["/bin/su"], found["/bin/sh"]) == ("-rwsr-xr-x 0/0", "lrwxrwxrwx 0/0 -> busybox")
    assert not [path for path in found if "deleted" in path]
    assert permitted_capabilities(image, "bin/ping") == NET_RAW


async def test_a_registry_gives_an_image_and_a_base(saved, registry, tmp_path):
    address, server = registry
    copy(saved, f"docker://{address}/team/box:1")
    assert_is_the_saved_image(await get_image(f"{address}/team/box:1"))
    with pytest.raises(FarmError, match=f"cannot pull {address}/team/box:2: .*manifest unknown"):
        await get_image(f"{address}/team/box:2")

    server.kill()
    text = f'FROM {address}/team/box:1\nRUN echo "$PRICE $PWD $(busybox id -u)" > own'
    image = await get_image(dockerfile(tmp_path / "task", text))
    assert_is_the_saved_image(image)
    assert text_in(image, "srv/own") == "$5 a=b /srv 1000\n"


async def test_the_map_puts_an_archive_in_a_references_place(saved, use_map):
    use_map('"127.0.0.1:1/rows/*" = "{name}.tar"')
    assert_is_the_saved_image(await get_image("127.0.0.1:1/rows/saved:latest"))


@pytest.mark.parametrize("transport", ["oci-archive", "oci"])
async def test_an_oci_archive_or_layout_is_an_image(saved, tmp_path, transport):
    copy(saved, f"{transport}:{tmp_path}/made")
    moved = (tmp_path / "made").rename(tmp_path / "é: b.tar")
    assert_is_the_saved_image(await get_image(f"oci:{moved}" if transport == "oci" else str(moved)))


async def test_an_image_for_another_processor_is_refused(empty_home, tmp_path):
    with pytest.raises(FarmError, match=r"arm\.tar: it is for linux/arm64"):
        await get_image(str(docker_save(tmp_path / "arm.tar", b"", "arm64")))


@pytest.mark.parametrize(("is_silent", "cause"), [(False, "refused"), (True, "no answer in 1 s")])
async def test_a_registry_out_of_reach_names_the_map(empty_home, monkeypatch, is_silent, cause):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if is_silent:
            port.listen()
            monkeypatch.setattr(pulling, "ANSWER_SECONDS", 1)
        with pytest.raises(FarmError, match=f"cannot pull .*{cause}; .* set ENVFARM_IMAGE_MAP$"):
            await get_image(f"127.0.0.1:{port.getsockname()[1]}/box:1")
