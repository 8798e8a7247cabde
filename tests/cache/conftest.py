import pytest


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVFARM_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("ENVFARM_CACHE_GIB", raising=False)


@pytest.fixture
def room_for(monkeypatch):
    """Sets the bound, in MiB."""
    return lambda mib: monkeypatch.setenv("ENVFARM_CACHE_GIB", str(mib / 1024))
