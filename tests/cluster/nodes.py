"""Real Ray nodes on this machine, for the tests in `sealed/`. Each has an address and a cache.

The `cluster` fixture gives a `Cluster` with no node yet. The first node to start is its head.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from json import dumps
from pathlib import Path

import psutil

from envfarm.config.cluster import ClusterConfig
from envfarm.paths import home
from leaks import VMMS, is_alive
from support import wait_for

MARK = "ENVFARM_TEST_NODE"
# `ray`, but it neither probes cloud metadata addresses nor looks up its route to the internet.
_RAY = f"""
import os, sys
from ray._private import ray_constants, services
from ray.scripts.scripts import main
if "--head" in sys.argv:
    from envfarm.cluster.private_ray import leave_out_the_dashboard
    leave_out_the_dashboard()
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: os.environ.get("{MARK}", "127.0.0.2")
main()
"""
RAY = [sys.executable, "-c", _RAY]
LIGHT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}
# Ray replaces 127.0.0.1 with the address that leads to the internet, and takes these as they are.
_addresses = (f"127.0.0.{n}" for n in count(2))


@dataclass
class Node:
    cluster: "Cluster"
    ip: str
    home: Path
    process: subprocess.Popen
    id: str = ""

    def processes(self, named=""):
        """All that it started, orphans too. An actor's name begins with `ray::` and its class."""
        found = {}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                # Ray overwrites a worker's environment with its title, but not its directory.
                is_ours = process.cwd() == str(self.home.parent)
                if is_ours or process.environ().get(MARK) == self.ip:
                    found |= {p.pid: p for p in (process, *process.children(recursive=True))}
        return [process for process in found.values() if is_alive(process, named)]

    def vmms(self):
        return self.processes(VMMS)

    def kill(self):
        """As a power cut does."""
        while processes := self.processes():
            _signal(processes, signal.SIGKILL)
        self.process.wait()

    def kill_ray(self):
        """Only the node's daemons, so that its actors and their children are left behind."""
        _signal([psutil.Process(self.process.pid), *self.processes("raylet")], signal.SIGKILL)
        self.process.wait()

    def freeze(self, named=""):
        _signal(self.processes(named), signal.SIGSTOP)

    def thaw(self):
        _signal(self.processes(), signal.SIGCONT)

    def drain(self, why="PREEMPTION"):
        """As when a machine is about to be taken away. Returns Ray's refusal, if it refuses."""
        reason = ["--reason", f"DRAIN_NODE_REASON_{why}", "--reason-message", "a test"]
        node = ["--address", self.cluster.address, "--node-id", self.id]
        done = subprocess.run([*RAY, "drain-node", *node, *reason], capture_output=True, text=True)
        return done.stderr if done.returncode else None


class Cluster:
    def __init__(self):
        # Short, for the sockets in it. On the cache's disk are the nodes' homes, for hard links.
        self._sockets = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        home().parent.mkdir(parents=True, exist_ok=True)
        self._folder = Path(tempfile.mkdtemp(prefix="envfarm-nodes-", dir=home().parent))
        self.nodes = []
        self.address = None

    def config(self, **keys):
        return ClusterConfig(address=self.address, **keys)

    def start(self, resources=None, *, warm=True, cpus=2, **environment):
        """Returns once it has joined. A `warm` node begins with a copy of this machine's cache."""
        ip = next(_addresses)
        (folder := self._folder / ip).mkdir()
        cache = folder / "cache"
        if warm and home().exists():
            _link_cache(cache)
        options = [f"--node-ip-address={ip}", f"--num-cpus={cpus}", "--disable-usage-stats"]
        options += [f"--resources={dumps(resources or {})}", f"--object-store-memory={200 << 20}"]
        # By default all nodes' workers draw on one range of ports.
        options += ["--min-worker-port=0", "--max-worker-port=0"]
        if self.address:
            command = [*RAY, "start", f"--address={self.address}"]
        else:
            self.address = f"{ip}:{(port := _free_port())}"
            command = [*RAY, "start", "--head", f"--port={port}", "--include-dashboard=false"]
            options += [f"--temp-dir={self._sockets}", "--no-monitor"]
        own = {MARK: ip, "ENVFARM_HOME": cache} | environment
        with (log := folder / "ray.log").open("w") as output:
            process = subprocess.Popen(
                [*command, *options, "--block"],
                cwd=folder,
                env=os.environ | LIGHT | {name: str(value) for name, value in own.items()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.nodes.append(node := Node(self, ip, cache, process))
        wait_for(lambda: "--block" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        (raylet,) = node.processes("raylet")
        node.id = next(a for a in raylet.cmdline() if a.startswith("--node_id=")).partition("=")[2]
        return node

    def logs(self):
        """What the actors printed."""
        files = sorted(self._sockets.glob("session_latest/logs/worker-*.err"))
        return "\n".join(file.read_text(errors="replace") for file in files)

    def close(self):
        for node in reversed(self.nodes):
            node.kill()
        for folder in (self._sockets, self._folder):
            shutil.rmtree(folder, ignore_errors=True)


def _link_cache(target):
    """Entries never change, so their large files are linked. Small ones may be locks."""

    def link(source, copy):
        (os.link if os.path.getsize(source) > 1 << 20 else shutil.copy2)(source, copy)

    # Another process may be adding or evicting an entry.
    with suppress(shutil.Error):
        passed_over = shutil.ignore_patterns("live")
        shutil.copytree(home(), target, symlinks=True, ignore=passed_over, copy_function=link)


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
