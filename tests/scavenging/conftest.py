import pytest

from envfarm import yielding


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("ENVFARM_API_KEY", raising=False)


@pytest.fixture
def hold(monkeypatch):
    """All that a test makes follows it, as the parts of a run that yields do."""
    hold = yielding.Hold()
    monkeypatch.setattr(yielding, "hold", lambda: hold)
    return hold


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from trainer.tiny import save_model

    return save_model(tmp_path_factory.mktemp("scavenger"), "qwen3_moe")
