"""Rows of `episodes.jsonl`: made up, or picked from a run."""

from envfarm.runs.rows import EpisodeRow, read_episodes


def row(reward=1.0, task="add", step=None, **fields):
    defaults = {
        "id": "eval-00000-000",
        "group": "eval-00000",
        "status": "error" if reward is None else "finished",
        "phase": "eval" if step is None else "train",
        "training_reward": reward,
        "stop": None,
        "turns": 1,
        "sampled_tokens": 1,
        "retries": 0,
        "error": None,
        "seconds": {},
    }
    return EpisodeRow(reward=reward, task=task, step=step, **defaults | fields)


def select(run, selection):
    return [r for r in read_episodes(run) if selection.admits(r) and selection.finds_text(run, r)]
