import os

import pytest

from resume import toy


@pytest.fixture
def here(tmp_path, monkeypatch):
    toy.lay_out(folder := tmp_path / "my work", toy.TRAINING)
    (folder / "eval.toml").write_text(toy.EVALUATION)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_", "NETRC"))]:
        monkeypatch.delenv(name)
    return folder
