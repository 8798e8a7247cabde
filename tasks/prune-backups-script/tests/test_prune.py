import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path("prune.sh").resolve()

KEPT = [
    "db-2024-03-02.tar.gz",
    "db-2024-03-01.tar.gz",
    "db-eu-2021-01-02.tar.gz",
    "db-eu-2021-01-01.tar.gz",
    "-my  files*-2024-01-03.tar.gz",
    "-my  files*-2024-01-02.tar.gz",
    "wiki-2019-01-01.tar.gz",
    "db-latest.tar.gz",
    "db-2020-1-1.tar.gz",
    "db-2020-01-01.tar.gz.sha256",
]
STALE = [
    "db-2023-12-31.tar.gz",
    "db-2023-02-01.tar.gz",
    "db-eu-2020-01-01.tar.gz",
    "-my  files*-2024-01-01.tar.gz",
]


@pytest.fixture
def share(tmp_path):
    share = tmp_path / "Team [Files]"
    share.mkdir()
    for modified, name in enumerate(KEPT + STALE):
        (share / name).touch()
        os.utime(share / name, (modified, modified))
    (share / "db-2025-01-01.tar.gz").mkdir()
    (share / "db-2025-01-01.tar.gz" / "db-2001-01-01.tar.gz").touch()
    return share


def prune(cwd, *args):
    return subprocess.run(["bash", SCRIPT, *args], cwd=cwd, capture_output=True, text=True)


def contents(folder):
    return {path.name for path in folder.rglob("*")}


@pytest.mark.parametrize(("flags", "deleted"), [([], STALE), (["-n"], [])])
def test_prunes_each_name_by_date(share, flags, deleted):
    before = contents(share)
    result = prune(share.parent, *flags, share.name, "2")
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == sorted(STALE)
    assert contents(share) == before - set(deleted)


def test_nothing_to_delete(share, tmp_path):
    for folder in (share, tmp_path):
        result = prune(tmp_path, folder, "10")
        assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize("args", [["."], [".", "0"], [".", "-1"], [".", "2x"], ["missing", "1"]])
def test_bad_arguments(share, args):
    before = contents(share)
    result = prune(share, *args)
    assert result.returncode == 2
    assert result.stderr
    assert contents(share) == before
