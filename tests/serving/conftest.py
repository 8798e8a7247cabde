import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from trainer.tiny import save_model

    return save_model(tmp_path_factory.mktemp("served"), "qwen3_moe")


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("ENVFARM_API_KEY", raising=False)
