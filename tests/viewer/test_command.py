import json
import re
import shutil
import socket

import pytest

from support import envfarm
from viewer import recorded

pytestmark = pytest.mark.heavy


def files(run):
    return {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]}


def test_json_and_a_report_leave_the_run_as_it_was(training, tmp_path):
    other = recorded.evaluation(tmp_path / "other", {"a": 0, "b": 0, "z": 1})
    before, page = files(training), tmp_path / "new folder/r.html"
    result = envfarm("view", training, "--compare", other, "--json", "--html", page)
    printed = json.loads(result.stdout)
    assert printed["episodes"] == {"finished": 43, "truncated": 0, "error": 3}
    signs = printed["worth_a_look"]
    assert (signs["disagreement"], signs["protected"]) == (["odd-5-0"], ["odd-5-1"])
    assert [(jump["task"], jump["step"]) for jump in signs["jumps"]] == [("leap", 3)]
    assert printed["comparison"]["difference"]["value"] == 1
    assert printed["comparison"]["only_there"] == ["z"]
    assert files(training) == before
    text = re.search(r'id="report">([^<]*)', page.read_text())[1]
    assert len(dict(json.loads(text)["runs"][0]["transcripts"])) == 46
    assert '"reasoning": "The test may be easier to satisfy than to fix.",' in text.splitlines()


def test_bad_input_gets_one_line(training, tmp_path):
    run = shutil.copytree(training, tmp_path / "run")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "not a run directory": [tmp_path],
            "is a folder": [run, "--html", tmp_path],
            "must end in .html": [training, "--html", run / "episodes.jsonl"],
            "not a directory": [run, "--html", run / "run.json/r.html"],
            "are for serving": [run, "--html", tmp_path / "r.html", "--port", 0],
            "already in use": [run, "--port", taken.getsockname()[1]],
        }
        for cause, arguments in cases.items():
            result = envfarm("view", *arguments)
            assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
            assert cause in result.stderr
