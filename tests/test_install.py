"""Installed outside the checkout, with no extras, envfarm runs the same job."""

import subprocess
import sys
import venv

import pytest

from support import ROOT, envfarm, read_rows

pytestmark = [pytest.mark.vm, pytest.mark.heavy, pytest.mark.usefixtures("farm")]

TASKS = ["semver-sort", "prune-backups-script"]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the working tree, so that uncommitted work is tested too."""
    git = [
        "git",
        f"--git-dir={folder}",
        f"--work-tree={ROOT}",
        "-c",
        "user.name=-",
        "-c",
        "user.email=-",
    ]
    subprocess.run(["git", "init", "-q", "--bare", folder], check=True)
    subprocess.run([*git, "add", "-A"], cwd=ROOT, check=True)
    subprocess.run([*git, "commit", "-qm", "Snapshot"], cwd=ROOT, check=True)
    return f"git+file://{folder}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_an_installed_copy_is_complete_and_light(tmp_path, source):
    venv.create(tmp_path / "env")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python"]
    subprocess.run([*pip, "install", "-q", source(tmp_path / "source")], check=True)
    program, packages = (
        [tmp_path / "env/bin/envfarm"],
        next(tmp_path.glob("env/lib/*/site-packages")),
    )
    assert not {"tasks", "images", "graders", "trainer", "tests", "torch"} & {
        p.name for p in packages.iterdir()
    }

    for name in TASKS:
        task, out = packages / "envfarm/_bundled/tasks" / name, tmp_path / name
        result = envfarm(
            "run",
            "--tasks",
            task,
            "--policy",
            "oracle",
            "--out",
            out,
            program=program,
            cwd=tmp_path,
        )
        assert result.returncode == 0, result.stderr
        assert [row["reward"] for row in read_rows(out / "episodes.jsonl")] == [1]

    demo = envfarm("run", program=program, cwd=tmp_path)
    assert demo.returncode == 2 and "train" in demo.stderr and demo.stderr.count("\n") == 1
