import pytest

from api.chat_server import ChatServer
from envfarm.controller import group
from envfarm.policy.openai import waiting
from judge.conftest import no_real_server  # noqa: F401
from judge.mock_server import serving


@pytest.fixture
async def server(no_real_server, monkeypatch):  # noqa: F811
    monkeypatch.setattr(waiting, "_FIRST_SECONDS", 0.001)
    monkeypatch.setattr(group, "RETRY_PAUSE_SECONDS", 0)
    async with serving(ChatServer()) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        yield server
    assert server.bad_histories == []
