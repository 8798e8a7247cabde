import tomllib
from pathlib import Path

import pytest

TYPES = {"port": int, "needs": list, "timeout_ms": int, "public": bool}
EXPECTED = {
    "db": (5432, [], 30000, False),
    "cache": (6379, [], 500, False),
    "api": (8080, ["cache", "db", "search"], 8000, True),
    "admin": (8081, ["api"], 8000, False),
    "search": (8083, ["db"], 2500, False),
    "metrics": (8082, [], 1000, False),
    "indexer": (9200, ["db", "search"], 60000, False),
}


@pytest.fixture
def services():
    return tomllib.loads(Path("services.toml").read_text())["services"]


def test_keys_and_types(services):
    for name, service in services.items():
        assert {key: type(value) for key, value in service.items()} == TYPES, name


def test_values(services):
    assert {
        name: (service["port"], sorted(service["needs"]), service["timeout_ms"], service["public"])
        for name, service in services.items()
    } == EXPECTED
