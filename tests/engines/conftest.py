import pytest


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    from trainer.tiny import save_model

    return save_model(tmp_path_factory.mktemp("moe"), "qwen3_moe")


@pytest.fixture
async def rig(moe, tmp_path, monkeypatch):
    from engines.rig import Rig

    for module in ("dialect", "member", "sampler"):
        monkeypatch.setattr(f"envfarm_trainer.remote.{module}.backoff", lambda _: 0.01)
    monkeypatch.setattr("envfarm_trainer.remote.model._CANARY_REQUESTS", ("Sort it.", "Why so?"))
    async with Rig(moe, tmp_path) as rig:
        yield rig
