"""`envfarm run` with real VMs, and the trainer's two ranks on two other nodes."""

import json
import subprocess

from cluster.sealed.test_trainer import RANK, ranks_on
from support import ENVFARM, add_task_folder, read_rows, wait_for
from tracking.test_prometheus import free_port, get, samples
from trainer.tiny import save_model

CONFIG = """
tasks = "add"
policy = "hf:./model"
out = "out"
group_size = 2
limits = {{ turns = 1, summaries = 0 }}
sampling = {{ turn_tokens = 4, threads = 1 }}
train = {{ ranks = 2, steps = 12, groups_per_step = 1, checkpoint_every = 2 }}
cluster = {{ address = "{}", hosts = {{ vms = 1 }}, trainer = {{ rank = 1 }} }}
tracking = {{ prometheus_port = {} }}
"""


def test_a_lost_rank_fails_the_run_and_a_resume_finishes_it(cluster, tmp_path):
    _, lost, kept = cluster.start({"vms": 1}), cluster.start(RANK), cluster.start(RANK)
    save_model(tmp_path / "model", "qwen3_moe", max_position_embeddings=16384)
    add_task_folder(tmp_path / "add")
    (tmp_path / "run.toml").write_text(CONFIG.format(cluster.address, port := free_port()))
    command, out = [*ENVFARM, "run", "run.toml", "--resume"], tmp_path / "out"

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as run:
        wait_for(lambda: (out / "checkpoints/step-000002").exists() or run.poll(), 900)
        assert run.poll() is None, run.stderr.read()
        metrics = samples(get(port)[1])
        lost.kill()
        said = run.stderr.read()
    assert run.returncode == 1 and "Traceback" not in said, said
    assert f"of the trainer was lost on node {lost.ip}/" in said
    assert json.loads((out / "run.json").read_text())["status"] == "failed"
    assert not ranks_on(kept)
    assert metrics["envfarm_hosts", "working"] == metrics["envfarm_pool_copies", "main"] == 1
    assert metrics["envfarm_step",] >= 2 and metrics["envfarm_pool_version", "main"] >= 1

    resumed = subprocess.run([*command, "--set", "train.ranks=1"], cwd=tmp_path)
    assert resumed.returncode == 0
    steps = read_rows(out / "metrics.jsonl")
    assert [row["step"] for row in steps] == list(range(1, 13))
    assert max(row["mismatch_kl"] for row in steps) < 1e-5
    assert len({row["id"] for row in read_rows(out / "episodes.jsonl")}) == 24
    assert (out / "checkpoints/step-000012/trainer/state.json").exists()
    assert not ranks_on(kept)
