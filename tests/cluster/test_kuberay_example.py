"""No Kubernetes runs here. These hold the example's three files to each other."""

import json
import re
import shlex
import tomllib

import yaml

from envfarm.cluster.session import Node
from envfarm.cluster.trainers.reservation import check_resources, shortage
from envfarm.config import RunConfig
from envfarm.formats.config_file import load_config
from support import ROOT

FOLDER = ROOT / "examples/kuberay"
CONFIG = load_config(RunConfig, FOLDER / "run.toml", [])
CLUSTER, _, POLICY = yaml.safe_load_all((FOLDER / "cluster.yaml").read_text())


def nodes_of(group):
    [container] = group["template"]["spec"]["containers"]
    limits = container["resources"]["limits"]
    # KubeRay puts the parameter in a shell command as it is.
    [custom] = shlex.split(group["rayStartParams"].get("resources", "{}"))
    resources = {"CPU": int(limits["cpu"]), "GPU": int(limits.get("nvidia.com/gpu", 0))}
    node = Node("id", "address", resources | json.loads(custom), False)
    return [(node, container)] * group.get("replicas", 1)


def test_the_run_fits_the_cluster():
    spec, cluster = CLUSTER["spec"], CONFIG.cluster
    pods = [p for g in (spec["headGroupSpec"], *spec["workerGroupSpecs"]) for p in nodes_of(g)]
    assert cluster.address == f"{CLUSTER['metadata']['name']}-head-svc:6379"
    assert len({container["image"] for _, container in pods}) == 1
    hosts = [
        container["resources"]["limits"] for node, container in pods if node.has(cluster.hosts)
    ]
    assert [(h["devices.kubevirt.io/kvm"], int(h["cpu"])) for h in hosts] == [
        ("1", CONFIG.farm.cpu_slots)
    ] * 4
    check_resources(cluster.trainer, CONFIG.train)
    [pool] = cluster.pools
    assert pool.resources == cluster.trainer
    assert not shortage([node for node, _ in pods], pool.resources, CONFIG.train.ranks + pool.count)
    assert f"ray[default]=={spec['rayVersion']}'" in (FOLDER / "Dockerfile").read_text()


def test_the_image_gets_the_package_and_the_run_and_no_other_file():
    lines = re.findall(r"^COPY (.*) \S+$", (FOLDER / "Dockerfile").read_text(), re.MULTILINE)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packaged = project["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]
    others = {"pyproject.toml", "README.md", "LICENSE", "examples/kuberay/run.toml"}
    assert set(" ".join(lines).split()) == {path.partition("/")[0] for path in packaged} | others


def test_it_has_a_token_and_lets_in_only_the_metrics_scraper():
    assert CLUSTER["spec"]["authOptions"] == {"mode": "token"}
    _, outside = POLICY["spec"]["ingress"]
    assert outside["ports"] == [{"port": CONFIG.tracking.prometheus_port}]
    assert all("NOT YET RUN" in file.read_text() for file in FOLDER.iterdir())
