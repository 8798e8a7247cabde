"""The training demo on two nodes. One is killed, and a third with an empty cache joins."""

import subprocess
import time
from collections import Counter

import pytest

from benchmarks.measure import show, success
from support import ENVFARM, read_rows, wait_for


@pytest.mark.timeout(2900)
def test_it_learns_while_one_node_dies_and_another_joins(cluster, tmp_path):
    head, doomed = cluster.start(), cluster.start()
    out, log, began = tmp_path / "run", tmp_path / "said", time.monotonic()
    settings = [f"--set=cluster.address={cluster.address}", "--set=concurrency=16"]
    with log.open("w") as said:
        run = subprocess.Popen([*ENVFARM, "run", "--out", out, *settings], stdout=said, stderr=said)

    def until(condition):
        wait_for(lambda: condition() or run.poll() is not None, 1500)
        assert run.poll() is None, log.read_text()

    def steps():
        return (out / "metrics.jsonl").read_text().count("\n") if out.exists() else 0

    until(lambda: (out / "run.json").exists() and steps() >= 4 and len(doomed.vmms()) >= 4)
    doomed.kill()
    newcomer = cluster.start(warm=False)
    until(lambda: f"host {newcomer.ip}/{newcomer.id[:6]} has joined" in log.read_text())
    until(newcomer.vmms)
    joined_at = steps()
    assert run.wait() == 0, log.read_text()
    print(log.read_text())

    rows, metrics = read_rows(out / "episodes.jsonl"), read_rows(out / "metrics.jsonl")
    trained = Counter(row["step"] for row in rows if row["phase"] == "train")
    assert trained == dict.fromkeys(range(1, 25), 16)
    assert len({row["id"] for row in rows}) == len(rows)
    assert len(set(Counter(r["step"] for r in rows if r["phase"] != "train").values())) == 1
    assert not [row for row in rows if row["reward"] is None]
    assert [row["step"] for row in metrics] == list(range(1, 25))
    assert max(row["staleness_max"] for row in metrics) <= 1
    assert f"host {doomed.ip}/{doomed.id[:6]} is out" in log.read_text()
    assert not head.vmms() + newcomer.vmms()

    before, after = success(out)
    print(f"held-out success {show(before)} -> {show(after)}; {len(rows)} episodes;")
    print(f"the third node worked from step {joined_at}; {time.monotonic() - began:.0f} s")
    assert after.value - before.value >= 0.2
