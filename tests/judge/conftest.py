import pytest

from envfarm.policy.openai import waiting
from judge.mock_server import judge_models, serving


@pytest.fixture(autouse=True)
def no_real_server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
async def server(no_real_server, monkeypatch):
    monkeypatch.setattr(waiting, "_FIRST_SECONDS", 0.001)
    async with serving() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        yield server


@pytest.fixture
async def models(server):
    async with judge_models() as models:
        yield models
