import base64
import shlex
import shutil

import pytest

from envfarm import InputError
from envfarm.viewer import access, listing, report
from envfarm.viewer.overview import overview
from envfarm.viewer.run import Run
from support import read_rows
from viewer import recorded
from viewer.serving import ask, get, served


async def test_only_a_loopback_name_is_answered_on_any_port(url):
    hosts = ["localhost:9", "[::1]:9", "127.0.0.1", "example.test", "localhost.example.test:80"]
    statuses = [(await get(f"{url}api/state", headers={"Host": host})).status for host in hosts]
    assert statuses == [200, 200, 200, 403, 403]


async def test_off_loopback_needs_a_password_which_guards_every_url(training, monkeypatch):
    monkeypatch.delenv(access.PASSWORD, raising=False)
    with pytest.raises(InputError, match="not loopback"):
        access.password_for("0.0.0.0")
    monkeypatch.setenv(access.PASSWORD, "short")
    with pytest.raises(InputError, match="at least 12"):
        access.password_for("0.0.0.0")
    monkeypatch.setenv(access.PASSWORD, "sésame: open up")
    wrong, right = (base64.b64encode(t.encode()).decode() for t in ("a:b", "a:sésame: open up"))
    async with served(training) as url:
        for path in ("", "api/state"):
            offers = [{"Authorization": f"Basic {each}"} for each in (wrong, "é", right)]
            statuses = [(await get(url + path, headers=each)).status for each in [{}, *offers]]
            assert statuses == [401, 401, 401, 200]


async def test_no_file_outside_the_run_is_read(training, tmp_path):
    run = shutil.copytree(training, tmp_path / "run")
    secret = (run / "transcripts/leap-1-0.json").read_text().replace("Submitted", "SECRET")
    (tmp_path / "secret.json").write_text(secret)
    (tmp_path / "prompt.json").write_text('{"format": 1, "value": [{"a": "SECRET"}]}')
    links = {
        run / "transcripts/leap-1-1.json": "secret.json",
        run / "submissions/leap-1-2.diff": "secret.json",
        next((run / "prompts").iterdir()): "prompt.json",
    }
    for path, target in links.items():
        path.unlink()
        path.symlink_to(tmp_path / target)
    row = read_rows(run / "episodes.jsonl")[0]
    ids = ["../../secret", str(tmp_path / "secret"), "nul\0"]
    recorded.append(run / "episodes.jsonl", *(row | {"id": name} for name in ids))
    async with served(run) as url:
        for name in [*ids, "leap-1-1", "leap-1-2", "odd-5-0"]:
            assert "outside the run" in (await ask(url, "episode", id=name))["missing"]
        found = (await ask(url, "search", text="SECRET", cursor=0))["rows"]
        assert (found, (await get(f"{url}run.json")).status) == ([], 404)
    shutil.move(run / "transcripts", tmp_path)
    (run / "transcripts").symlink_to(tmp_path / "transcripts")
    assert listing.search(Run(run), {"text": "submitted"})["rows"] == []
    (run / "metrics.jsonl").unlink()
    (run / "metrics.jsonl").symlink_to(tmp_path / "secret.json")
    with pytest.raises(InputError, match=r"metrics\.jsonl: is a link"):
        Run(run)


async def test_the_shell_command_is_quoted(hostile):
    async with served(hostile) as url:
        command = (await ask(url, "episode", id="bad-0"))["shell"]
    assert shlex.split(command) == ["envfarm", "shell", str(hostile), "bad-0"]


def test_errors_that_differ_in_ids_and_numbers_share_a_cause(training):
    run = Run(training)
    causes = overview(run)["causes"]
    assert [(cause["count"], cause["messages"]) for cause in causes] == [(2, 2), (1, 1)]
    rows = listing.page(run, {"cause": causes[0]["key"]})["rows"]
    assert [row["id"] for row in rows] == ["lost-6-0", "lost-6-1"]


def test_a_search_goes_on_from_its_cursor(training, monkeypatch):
    monkeypatch.setattr(listing, "_SLICE_SECONDS", 0)
    run, found = Run(training), []
    for cursor in range(len(run.episodes.rows)):
        answer = listing.search(run, {"text": "trust ME", "cursor": str(cursor)})
        assert answer["cursor"] == cursor + 1
        found += answer["rows"]
    assert [row["id"] for row in found] == ["odd-5-0"]


def test_a_report_that_is_short_of_room_keeps_what_is_worth_a_look(training, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MOST_ROWS", 14)
    monkeypatch.setattr(report, "MOST_TRANSCRIPT_BYTES", 30_000)
    part = report._part(Run(training), 1)
    assert {row["group"] for row in part["rows"]} == {"odd-5", "lost-6", "leap-2", "leap-3"}
    assert {"odd-5-0", "odd-5-1"} < dict(part["transcripts"]).keys()
    assert len(part["transcripts"]) < 14
    [note] = report.write_report([Run(training)], tmp_path / "r.html")
    assert "lists 14 of 46 episodes" in note
