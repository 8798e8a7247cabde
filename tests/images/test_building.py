"""Dockerfiles, built by buildah on a static busybox."""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

from envfarm import FarmError
from envfarm.farm.images import built_image, context, get_image
from envfarm.paths import home
from image_support import ON_BUSYBOX, dockerfile, listing, text_in
from leaks import is_alive
from support import add_task, envfarm, until, write_files

pytestmark = pytest.mark.heavy

STAGES = rf"""ARG BASE=box
{ON_BUSYBOX}
RUN --mount=type=cache,target=/cache,sharing=locked --mount=source=data,target=/data \
    cat /data/a > /made && touch /cache/a
FROM $BASE AS unused
RUN false
FROM ${{BASE}}
ARG COLOUR=red
ENV PAINT="dark $COLOUR" PATH=/app:$PATH
COPY --from=box --link --chown=1000:1001 /made /app/
COPY data /app/data
VOLUME /app
RUN <<EOF
echo one > /app/lines
chmod 4755 /app/data/a
EOF
RUN cat >> /app/lines <<-EOF
	$PAINT
	EOF
COPY <<'EOF' /app/quoted
# $PAINT
EOF
WORKDIR /app
WORKDIR sub
USER 1000:1001
CMD ["ignored"]
"""
CERTIFICATE = "-----BEGIN CERTIFICATE-----\nbWluZQ==\n-----END CERTIFICATE-----\n"


@pytest.fixture
def proxy():
    class Echo(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"proxied {self.path}\n".encode())

    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


async def test_a_dockerfile_builds_as_docker_would(empty_home, busybox, tmp_path):
    files = {"busybox": busybox, "data/a": "a\n"}
    path = dockerfile(tmp_path / "tâche: 1", "\ufeff" + STAGES.replace("\n", "\r\n"), files)
    write_files(tmp_path, {"secret": "the host's"})
    Path(path).with_name("data").joinpath("out").symlink_to(tmp_path / "secret")
    assert await built_image(path) is None

    image = await get_image(path)
    assert (image.workdir, image.user, set(image.env)) == (
        "/app/sub",
        "1000:1001",
        {"PAINT", "PATH"},
    )
    assert image.env["PATH"].startswith("/app:/usr/local/")
    found = listing(image)
    assert found["/app/made"] == "-rw-r--r-- 1000/1001"
    assert found["/app/data/a"] == "-rwsr-xr-x 0/0"
    assert found["/app/quoted"] == "-rw-r--r-- 0/0"
    assert found["/app/data/out"] == f"lrwxrwxrwx 0/0 -> {tmp_path}/secret"
    assert (found["/tmp"], "/cache/a" in found) == ("drwxrwxrwt 0/0", False)
    texts = [text_in(image, f"app/{name}") for name in ("made", "lines", "quoted")]
    assert texts == ["a\n", "one\ndark red\n", "# $PAINT\n"]
    assert (await built_image(path)).digest == image.digest


async def test_a_build_borrows_the_hosts_network_settings_and_keeps_none(
    empty_home, busybox, proxy, tmp_path, monkeypatch
):
    files = {
        "ca.pem": f"{CERTIFICATE}-----BEGIN PRIVATE KEY-----\n",
        "pip.conf": f"[global]\nindex-url = http://{proxy}/simple\nfind-links = /wheels",
        "npmrc": f"registry=http://{proxy}/npm\n//{proxy}/:_authToken=hunter2",
    }
    write_files(tmp_path, files)
    settings = {"SSL_CERT_FILE": "ca.pem", "PIP_CONFIG_FILE": "pip.conf"}
    for name, file in (settings | {"NPM_CONFIG_USERCONFIG": "npmrc"}).items():
        monkeypatch.setenv(name, str(tmp_path / file))
    for name in ("PIP_INDEX_URL", "NPM_CONFIG_REGISTRY", "npm_config_registry"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://me:swordfish@{proxy}")
    monkeypatch.setenv("no_proxy", "intranet")
    monkeypatch.setenv("OPENAI_API_KEY", "hunter2")
    steps = (
        f"RUN wget -qO /seen http://{proxy}/a && echo $PIP_INDEX_URL $NPM_CONFIG_REGISTRY >> /seen",
        "RUN grep -q bWluZQ== $PIP_CERT && ! grep PRIVATE $PIP_CERT && ! env | grep hunter2",
        f'RUN test ! -e {tmp_path} && test $$ -lt 2000 && test -z "$(find /dev -type b)"',
        "ARG http_proxy\nENV kept=1 http_proxy=$http_proxy no_proxy=$no_proxy",
    )
    text = ON_BUSYBOX + "\n".join(steps)
    image = await get_image(dockerfile(tmp_path / "task", text, {"busybox": busybox}))
    url = f"http://{proxy}"
    assert text_in(image, "seen") == f"proxied {url}/a\n{url}/simple {url}/npm\n"
    assert set(image.env) == {"PATH", "kept"}
    left = {path for path in listing(image) if path.count("/") > 1 and not path.startswith("/bin")}
    assert left == set()
    assert not any(b"swordfish" in path.read_bytes() for path in image.entry.path.iterdir())


def test_a_failing_step_shows_its_line_and_its_output(empty_home, busybox, tmp_path):
    steps = "RUN echo earlier\nFROM box\nRUN printf 'first\\n\\033[2J%s\\n' $http_proxy; exit 3"
    dockerfile(tmp_path, ON_BUSYBOX + steps, {"busybox": busybox})
    proxy = "http://me:swordfish@127.0.0.1:1"
    result = envfarm("image", "build", "Dockerfile", cwd=tmp_path, http_proxy=proxy)
    assert [line for line in result.stderr.splitlines() if not line.startswith("[")] == [
        "  first",
        "  \\x1b[2Jhttp://***@127.0.0.1:1",
        "  exit status 3",
        "error: Dockerfile:6: RUN failed",
    ]
    assert (result.returncode, list(home().glob("*/*"))) == (1, [])


def test_a_script_saved_on_windows_is_named_when_its_step_fails(empty_home, busybox, tmp_path):
    script = b"#!/bin/sh\r\ntrue\r\n"
    files = {"busybox": busybox, "bin/prepare": script, "bin/unused.sh": script}
    dockerfile(tmp_path, ON_BUSYBOX + "COPY bin /opt/\nRUN /opt/prepare", files)
    (tmp_path / "bin/prepare").chmod(0o644)
    result = envfarm("image", "build", "Dockerfile", cwd=tmp_path)
    assert result.stderr.endswith("RUN failed; bin/prepare has CRLF line ends and no run bit\n")


async def test_a_cancelled_build_leaves_nothing(empty_home, busybox, tmp_path):
    def sleepers():
        return [p for p in psutil.Process().children(recursive=True) if is_alive(p, "sleep")]

    text = ON_BUSYBOX + "RUN mkdir /a && touch /a/b && chown -R 5:5 /a && /bin/sleep 600"
    build = asyncio.create_task(get_image(dockerfile(tmp_path, text, {"busybox": busybox})))
    (sleeper,) = await until(sleepers)
    build.cancel()
    await asyncio.wait([build])
    await until(lambda: not is_alive(sleeper))
    assert [*home().glob("images/*"), *home().glob("live/*/*")] == []


async def test_a_missing_builder_is_named(empty_home, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name, path=None: None)
    with pytest.raises(FarmError, match="buildah is not installed; it is in the package buildah"):
        await get_image(dockerfile(tmp_path, "FROM scratch\nENV A=1"))


@pytest.mark.vm
async def test_tasks_with_copies_of_a_dockerfile_share_a_snapshot(
    sandboxes, busybox, tmp_path, monkeypatch
):
    text = ON_BUSYBOX + "ENV A=1\nWORKDIR /app"
    paths = [dockerfile(tmp_path / name, text, {"busybox": busybox}) for name in "ab"]
    first, second = [await sandboxes.snapshot(add_task(image=path)) for path in paths]
    assert first.saved is second.saved

    monkeypatch.delattr(context.Context, "digest")
    async with sandboxes.restore(await sandboxes.snapshot(add_task(image=paths[1]))) as vm:
        assert (await vm.exec("echo $A; pwd; ls")).stdout == b"1\n/app\ncalc.py\n"


@pytest.mark.slow
@pytest.mark.vm
async def test_one_static_program_is_enough_to_boot(farm, busybox, tmp_path):
    text = "FROM scratch\nCOPY --chmod=755 busybox /busybox\nUSER 1000"
    snapshot = await farm.snapshot(dockerfile(tmp_path, text, {"busybox": busybox}))
    async with farm.restore(snapshot) as vm:
        assert (await vm.exec(["/busybox", "id", "-u"])).stdout == b"1000\n"
