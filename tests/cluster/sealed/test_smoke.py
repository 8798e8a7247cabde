"""A real Ray, real VMs, and a grader that is not installed."""

import json

import psutil

from leaks import is_alive
from support import ADD_TOML, add_task_folder, envfarm, read_rows, write_files

GRADER = """
import os
from pathlib import Path
from envfarm import Grader, Score

class Mentions(Grader):
    async def grade(self, attempt):
        from matching import holds
        word = (Path(__file__).parent / "word.txt").read_text()
        return Score(value=holds(attempt.diff, word), reason=__file__)
"""


def test_an_evaluation_on_a_private_ray(tmp_path):
    add_task_folder(tmp_path / "add", ADD_TOML + '[[graders]]\ntype = "../mentions.py:Mentions"')
    beside = {"matching.py": "def holds(text, word): return float(word in text)"}
    write_files(tmp_path, {"mentions.py": GRADER, "word.txt": "a + b"} | beside)
    before = set(psutil.pids())
    flags = ["--tasks", "add", "--policy", "oracle", "--group-size", 2, "--out", "run", "--json"]
    result = envfarm("run", *flags, "--set", "cluster.address=local", cwd=tmp_path)
    print(result.stderr)

    assert result.returncode == 0
    assert json.loads(result.stdout)["status"] == "finished"
    rows = read_rows(tmp_path / "run/episodes.jsonl")
    assert [row["reward"] for row in rows] == [1, 1]
    transcript = tmp_path / f"run/transcripts/{rows[0]['id']}.json"
    grade = json.loads(transcript.read_text())["grades"][1]
    # It has the name that it has on one host, and ran from the host's copy.
    assert grade["grader"] == f"{tmp_path}/mentions.py:Mentions"
    assert not grade["score"]["reason"].startswith(str(tmp_path))
    assert json.loads((tmp_path / "run/run.json").read_text())["backend"] in result.stderr
    assert "ray" not in result.stderr.replace(str(tmp_path), "")
    assert not [p for p in psutil.process_iter() if p.pid not in before and is_alive(p)]
