import socket

import pytest


def pytest_collection_modifyitems():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("these tests start Ray: run them through tests/cluster/test_sealed.py", 2)
