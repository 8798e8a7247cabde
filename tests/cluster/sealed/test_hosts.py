"""Hosts join, drain, die, freeze and break under a real run with real VMs."""

import json
import signal

import pytest

from cluster.watched import WatchedRun
from leaks import is_alive
from support import read_rows, wait_for

LEASE = "cluster.lease_seconds=10"


def test_a_host_joins_and_another_drains(cluster, tmp_path):
    head, first = cluster.start(), cluster.start({"vms": 1})
    run = WatchedRun(tmp_path, cluster.address, 8, "cluster.hosts={vms=1}").start()
    run.until_full(first.ip)
    second = cluster.start({"vms": 1})
    run.until_full(second.ip)
    assert len(first.vmms()) == len(second.vmms()) == 2
    run.until(lambda: read_rows(run.out / "timeline.jsonl")[-1]["jobs"]["graders"] == 4)
    moment = read_rows(run.out / "timeline.jsonl")[-1]
    assert moment["running"] + moment["parked"] == 4
    assert moment["busy"]["graders"] == 1

    assert "no longer idle" in first.drain("IDLE_TERMINATION")
    assert first.drain() is None
    run.until(lambda: "is draining" in run.said)
    run.let_go(first.ip)
    run.until(lambda: "has drained" in run.said)
    # Nothing of the run keeps it, so Ray lets it go.
    wait_for(lambda: not first.processes("raylet"))
    run.let_go(second.ip)

    graded = run.finish()
    began = run.began_on(first.ip)
    assert {id_ for id_ in graded if graded[id_] == first.ip} == set(began)
    assert len(began) + len(run.began_on(second.ip)) == run.size
    assert len(began) < run.size / 2
    assert not run.began_on(head.ip)
    assert not second.vmms()
    assert json.loads((run.out / "run.json").read_text())["backend"]


@pytest.mark.parametrize("death", ["kill", "kill_ray"])
def test_the_groups_of_a_dead_node_run_again_and_its_vms_end(cluster, tmp_path, death):
    head, other = cluster.start(), cluster.start()
    run = WatchedRun(tmp_path, cluster.address, 6, LEASE).start()
    run.until_full(head.ip, other.ip)
    vmms = other.vmms()
    assert vmms
    getattr(other, death)()
    run.until(lambda: not any(map(is_alive, vmms)))
    run.let_go(head.ip)
    assert set(run.finish().values()) == {head.ip}
    assert sorted(run.began_on(head.ip)) == sorted(set(run.began_on(head.ip)))
    assert f"host {other.ip}/{other.id[:6]} is out" in run.said


def test_what_a_frozen_node_returns_late_is_dropped(cluster, tmp_path):
    head, other = cluster.start(), cluster.start()
    run = WatchedRun(tmp_path, cluster.address, 6, LEASE).start()
    run.until_full(head.ip, other.ip)
    vmms, held = other.vmms(), run.began_on(other.ip)
    other.freeze()
    run.until(lambda: "is out" in run.said)
    run.let_go(other.ip)
    other.thaw()
    run.until(lambda: not any(map(is_alive, vmms)))
    run.let_go(head.ip)
    run.finish()
    assert all((run.began_on(head.ip) + run.began_on(other.ip)).count(id_) == 2 for id_ in held)


def test_vms_end_with_the_lease_of_a_controller_that_ray_takes_for_alive(cluster, tmp_path):
    head = cluster.start()
    run = WatchedRun(tmp_path, cluster.address, 3, LEASE).start()
    run.until_full(head.ip)
    assert head.vmms()
    run.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: not head.vmms() and not head.processes("ray::Host"))
    run.let_go(head.ip)
    run.process.send_signal(signal.SIGCONT)
    run.finish()
    assert "#2 has joined" in run.said


def test_a_killed_controller_leaves_no_vm_and_its_run_resumes(cluster, tmp_path):
    head, other = cluster.start(), cluster.start()
    run = WatchedRun(tmp_path, cluster.address, 6, LEASE).start()
    run.until_full(head.ip, other.ip)
    run.let_go(head.ip)
    run.until(lambda: len(read_rows(run.out / "episodes.jsonl")) >= 2)
    assert other.vmms()
    run.process.kill()
    run.process.wait()
    recorded = {row["id"] for row in read_rows(run.out / "episodes.jsonl")}
    wait_for(lambda: not head.vmms() and not other.vmms())

    run.let_go(other.ip)
    run.start(["--resume"]).finish()
    began = run.began_on(head.ip) + run.began_on(other.ip)
    assert all(began.count(id_) == 1 for id_ in recorded)


def test_a_run_ends_with_rays_head_and_resumes_on_another(cluster, tmp_path):
    head, other = cluster.start(), cluster.start()
    run = WatchedRun(tmp_path, cluster.address, 3, LEASE).start()
    run.until_full(head.ip, other.ip)
    head.kill()
    assert run.process.wait(200) == 1
    print(run.said)
    wait_for(lambda: not other.vmms())

    run.let_go("local")
    run.start(["--resume", "--set=cluster.address=local"]).finish()


def test_broken_hosts_cost_no_episode(cluster, tmp_path):
    head, failing = cluster.start(), cluster.start()
    homeless = cluster.start(warm=False, ENVFARM_HOME="/proc/nowhere")
    (tmp_path / f"break-{failing.ip}").touch()
    run = WatchedRun(tmp_path, cluster.address, 30, "errors.retries=0").start()
    run.until(lambda: f"host {homeless.ip}/{homeless.id[:6]} is out" in run.said)
    run.until(lambda: f"host {failing.ip}/{failing.id[:6]} has joined" in run.said)
    run.let_go(head.ip)
    assert set(run.finish().values()) == {head.ip}
    assert "failed 3 groups in a row that other hosts could run" in run.said
    assert "the disk is on fire" in run.said
