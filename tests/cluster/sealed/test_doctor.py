"""`envfarm doctor --cluster` from the outside, with real nodes and VMs."""

import json
import os

from support import envfarm, write_files

VMS = {"vms": 1}
OLD = """
from importlib import metadata
real = metadata.version
metadata.version = lambda name: "0.0.1" if name == "envfarm" else real(name)
"""
# As on a disk that has stopped answering.
LATE_AND_HUNG = """
import sys, time
if "default_worker" in str(sys.orig_argv):
    from envfarm import scratch
    now, time.time = time.time, lambda: now() - 100
    scratch.sweep = lambda: time.sleep(3600)
"""


def doctor(address, *options, status):
    result = envfarm("doctor", "--cluster", address, "--json", *options)
    print(result.stderr)
    assert result.returncode == status
    assert "Traceback" not in result.stderr
    report = json.loads(result.stdout)
    assert report["passed"] == (status == 0)
    return {node["id"]: node for node in report["nodes"]}, result.stderr


def with_verdict(verdict, node):
    return {c["subject"]: c["detail"] for c in node["checks"] if c["verdict"] == verdict}


def test_a_private_ray_is_one_host():
    nodes, text = doctor("local", status=0)
    [node] = nodes.values()
    assert node["backend"].startswith("QEMU") and node["host_type"] in text
    assert node["memory_mib"] > 0 and node["disk_mib"] > 0
    assert "1 node, 0 failed; 1 host of 1 type can run VMs" in text


def test_a_cold_host_boots_through_the_store_and_other_nodes_boot_nothing(cluster, tmp_path):
    head, cold = cluster.start(warm=False), cluster.start(VMS, warm=False)
    keys = ["--set=cluster.hosts.vms=1", f"--set=cluster.store={tmp_path}"]
    nodes, _ = doctor(cluster.address, *keys, status=0)
    assert (nodes[head.id]["is_host"], nodes[head.id]["backend"]) == (False, None)
    assert {"store", "VMs"} <= with_verdict("ok", nodes[cold.id]).keys()
    assert not cold.vmms()
    _, text = doctor(cluster.address, "--set=cluster.hosts.typo=1", status=1)
    assert "none has the resources in cluster.hosts" in text


def test_each_faulty_node_is_named_and_a_hung_one_is_not_waited_for(cluster, tmp_path):
    def running(name, code):
        folder = write_files(tmp_path / name, {"sitecustomize.py": code})
        return cluster.start(VMS, warm=False, PYTHONPATH=f"{folder}:{os.environ['PYTHONPATH']}")

    head = cluster.start()
    broken = cluster.start(VMS, warm=False, ENVFARM_HOME="/dev/null")
    old = running("old", OLD)
    late = running("late", LATE_AND_HUNG)
    nodes, text = doctor(cluster.address, "--timeout=60", "--set=cluster.hosts.vms=1", status=1)
    assert not with_verdict("fail", nodes[head.id])
    assert "set ENVFARM_HOME" in with_verdict("fail", nodes[broken.id])["cache"]
    assert with_verdict("fail", nodes[old.id])["envfarm"].startswith("has envfarm 0.0.1; install")
    assert with_verdict("fail", nodes[late.id])["VMs"].startswith("no answer in 60 s")
    assert -105 < nodes[late.id]["clock_seconds"] < -95
    assert "clock" in with_verdict("warn", nodes[late.id])
    assert all(f"on {node.ip}/" in text for node in (broken, old, late))
    assert "4 nodes, 3 failed" in text
    assert not late.processes("ray::Inspector")
