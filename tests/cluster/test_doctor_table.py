"""What `envfarm doctor --cluster` prints. `sealed/test_doctor.py` runs it on real nodes."""

import pytest

from envfarm.cli.doctor_cluster import check_cluster, render
from envfarm.cluster.doctor.report import Boot, Capacity, NodeReport
from envfarm.errors import InputError
from envfarm.farm.checkup import Finding, Verdict


def node(number, *findings, host_type="aaaa"):
    capacity = Capacity(64, (200 + number % 50) << 10, 900 << 10)
    boot = Boot("Firecracker", host_type) if host_type else None
    name = f"10.0.{number // 250}.{number % 250}/{number:06x}"
    return NodeReport(name, str(number), True, 0, capacity, number / -1000, boot, list(findings))


def test_500_nodes_take_a_few_lines_with_the_faults_first():
    def low(number):
        return Finding(Verdict.WARN, "cache", f"/cache, {number % 3} GiB free")

    nodes = [node(n, host_type="bbbb" if n < 50 else "aaaa") for n in range(459)]
    nodes += [node(n, low(n)) for n in range(459, 499)]
    nodes.append(node(499, Finding(Verdict.FAIL, "VMs", "\x1b[2Jno\nboot"), host_type=None))
    assert render(nodes).splitlines() == [
        "      nodes  CPUs  GPUs  memory GiB  disk GiB  clock s  type  backend",
        "FAIL  1      64    0     249         900       -0.5     -     -",
        "warn  40     64    0     209-248     900       -0.5     aaaa  Firecracker",
        "ok    409    64    0     200-249     900       -0.5     aaaa  Firecracker",
        "ok    50     64    0     200-249     900       +0.0     bbbb  Firecracker",
        "",
        r"FAIL  VMs: \x1b[2Jno\nboot",
        "      on 10.0.1.249/0001f3",
        "warn  cache: /cache, 0 GiB free",
        "      on 10.0.1.209/0001cb, 10.0.1.210/0001cc, 10.0.1.211/0001cd and 37 more",
        "",
        "500 nodes, 1 failed; 499 hosts of 2 types can run VMs",
    ]


def test_500_nodes_that_all_differ_fit_a_screen():
    nodes = [node(n, Finding(Verdict.WARN, f"{n}", "x"), host_type=f"{n}") for n in range(500)]
    lines = render(nodes).splitlines()
    assert len(lines) < 55
    assert lines.count("and 485 more, which --json lists") == 2


@pytest.mark.parametrize(
    ("address", "backend", "keys", "message"),
    [
        ("ray://head", "auto", [], "^--cluster: cluster.address: .*HOST:PORT"),
        ("", "auto", [], "^--cluster: cluster.address: "),
        ("local", "kvm", [], "^unknown backend 'kvm'"),
        ("local", "auto", ["train.steps=1"], "^--set: train.steps: doctor takes keys of"),
    ],
)
def test_bad_input_is_refused_before_ray_starts(address, backend, keys, message):
    with pytest.raises(InputError, match=message):
        check_cluster(address, backend, keys, 1, {})
