"""A cluster that cannot take the run costs one line, and leaves no run directory."""

import secrets
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support import add_task_folder, envfarm, write_files


@pytest.fixture
def refusal(tmp_path):
    def run(address, *settings, status=2, **options):
        flags = [f"--set={each}" for each in (f"cluster.address={address}", *settings)]
        flags += ["--tasks", add_task_folder(tmp_path / "add"), "--policy", "oracle"]
        result = envfarm("run", *flags, "--out", "run", cwd=tmp_path, **options)
        print(result.stderr)
        assert (result.returncode, result.stdout) == (status, "")
        # The others say how far it has come.
        [line] = (line for line in result.stderr.splitlines() if not line.startswith("[0"))
        assert not (tmp_path / "run/run.json").exists()
        return line

    return run


def test_nobody_listens(refusal):
    with socket.socket() as unused:
        unused.bind(("127.0.0.2", 0))
        address = f"127.0.0.2:{unused.getsockname()[1]}"
        assert f"cluster.address: nothing answers at {address}" in refusal(address)


def test_the_machine_is_no_node(refusal):
    with socket.create_server(("127.0.0.2", 0)) as server:
        assert "this machine is not a node" in refusal(f"127.0.0.2:{server.getsockname()[1]}")


def test_a_running_cluster(cluster, refusal):
    cluster.start()
    assert "cluster.hosts: no node has kvm = 1" in refusal(cluster.address, "cluster.hosts={kvm=1}")
    assert "token" in refusal(cluster.address, RAY_AUTH_TOKEN=secrets.token_hex(32))

    older = "import ray; ray.__version__ = '2.0.0'; from envfarm.cli import main; main()"
    line = refusal(cluster.address, program=[sys.executable, "-c", older])
    assert "Version mismatch" in line
    assert "2.0.0" in line

    with HTTPServer(("127.0.0.2", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            assert "is not the head of a Ray" in refusal(f"127.0.0.2:{server.server_port}")
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("files", "says"),
    [
        ({"envfarm-9.9.dist-info/METADATA": "Name: envfarm\nVersion: 9.9\n"}, "has envfarm 9.9"),
        ({"envfarm/__init__.py": "raise ModuleNotFoundError('envfarm')"}, "has no envfarm"),
    ],
)
def test_a_node_with_the_wrong_envfarm(cluster, refusal, tmp_path, files, says):
    cluster.start()
    node = cluster.start(warm=False, PYTHONPATH=write_files(tmp_path / "site", files))
    assert f"node {node.ip}/{node.id[:6]} {says}; install" in refusal(cluster.address)


def test_no_farm_can_start(cluster, refusal):
    cluster.start(warm=False, ENVFARM_HOME="/proc/nowhere")
    assert "/proc/nowhere" in refusal(cluster.address, status=1)
