import os
import secrets
import socket
from contextlib import closing

import pytest

from cluster.nodes import Cluster
from support import ROOT


def pytest_collection_modifyitems():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("these tests start Ray: run them through tests/cluster/test_sealed.py", 2)


@pytest.fixture(scope="session", autouse=True)
def _environment_of_nodes_and_controllers():
    with pytest.MonkeyPatch.context() as patch:
        paths = [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        yield


@pytest.fixture
def cluster(no_leaks):
    with closing(Cluster()) as cluster:
        yield cluster
        print(cluster.logs())


@pytest.fixture(scope="module")
def shared_cluster():
    """For tests that harm no node. It has a head, and they may add more."""
    with closing(Cluster()) as cluster:
        cluster.start()
        yield cluster
