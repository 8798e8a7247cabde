from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from release.rig import WORDS, altered, pad, poison, scramble, teach

    root = tmp_path_factory.mktemp("my models")
    better = teach(root / "better", WORDS)
    return SimpleNamespace(
        current=teach(root / "current", WORDS[:2]),
        better=better,
        damaged=altered(better, root / "damaged", scramble),
        nan=altered(better, root / "nan", poison),
        slow=altered(better, root / "slow", pad),
    )


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("ENVFARM_API_KEY", raising=False)
