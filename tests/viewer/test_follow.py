import json
import os

from hypothesis import given, settings
from hypothesis import strategies as st

from envfarm.viewer import follow
from envfarm.viewer.curves import timeline
from envfarm.viewer.follow import Tail
from envfarm.viewer.run import Run, Step
from support import ROOT
from viewer import recorded


def steps(tail):
    tail.advance()
    while tail.share_read < 1:
        tail.advance()
    return [row.step for row in tail.rows]


@settings(max_examples=25)
@given(st.lists(st.integers(1, 60), max_size=8), st.sampled_from(["\n", "\r\n", "\n\n"]))
def test_rows_arrive_once_however_the_writes_are_cut(tmp_path_factory, sizes, end):
    path = tmp_path_factory.mktemp("tail") / "rows"
    rest = ("\ufeff" + "".join(f'{{"step": {n}, "é": "\\udc80"}}{end}' for n in range(9))).encode()
    tail = Tail(path, Step)
    for size in [*sizes, len(rest)]:
        with path.open("ab") as file:
            file.write(rest[:size])
        rest = rest[size:]
        steps(tail)
    assert (steps(tail), tail.unreadable, tail.rewrites) == (list(range(9)), 0, 0)


def test_a_file_that_is_replaced_or_rewritten_is_read_afresh(tmp_path):
    path, tail = tmp_path / "rows", Tail(tmp_path / "rows", Step)
    recorded.append(path, {"step": 1}, {"step": 2})
    assert steps(tail) == [1, 2]
    recorded.append(tmp_path / "new", {"step": 3}, {"step": 2})
    (tmp_path / "new").replace(path)
    assert steps(tail) == [3, 2]
    path.write_text('{"step": 4}\n{"step": 5}\n{"step": 6}\n')
    assert (steps(tail), tail.rewrites) == ([4, 5, 6], 2)


def test_bad_and_overlong_rows_are_counted_and_passed(tmp_path, monkeypatch):
    monkeypatch.setattr(follow, "_CHUNK_BYTES", 16)
    monkeypatch.setattr(follow, "MAX_LINE_CHARS", 100)
    lines = ['{"step": 1}', "junk", "[]", json.dumps({"step": 9, "x": "x" * 999}), '{"step": 2}']
    (tmp_path / "rows").write_text("\n".join([*lines, '{"step": 3']))
    tail = Tail(tmp_path / "rows", Step)
    assert (steps(tail), tail.unreadable) == ([1, 2], 3)


def test_a_run_is_live_while_its_writer_holds_the_lock(tmp_path):
    writer = recorded.start(tmp_path)
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    run = Run(tmp_path)
    version = run.version
    run.refresh()
    assert (run.status, run.version) == ("running", version)
    del writer
    (tmp_path / ".lock").touch()
    run.refresh()
    assert run.status == "running", "a fresh lock may be held on another host"
    os.utime(tmp_path / ".lock", (0, 0))
    run.refresh()
    assert (run.status, run.version) == ("killed", version + 1)


def test_a_timeline_never_goes_back_and_may_be_missing(tmp_path):
    recorded.start(tmp_path).finish("finished")
    recorded.append(tmp_path / "timeline.jsonl", *map(recorded.moment, (10, 20, 30, 40, 25, 35)))
    assert [moment["to"] for moment in timeline(Run(tmp_path))] == [10, 20, 25, 35]
    assert timeline(Run(ROOT / "tests/stored/run-1")) == []
