"""Finds the weights that `--store` stands for. It is asked again and again, as runs come and go."""

from pathlib import Path

from envfarm.errors import InputError
from envfarm.policy.servable import Whereabouts
from envfarm.runs import rows
from envfarm.runs.checkpoints import Checkpoints
from envfarm.runs.reader import read_facts
from envfarm.runs.weight_store import is_url, store_within


def whereabouts(store: str) -> Whereabouts:
    """Of a store, a run directory, or a path that will be one of them."""
    if is_url(store):
        return Whereabouts(store)
    path = Path(store)
    run = path.parent if path.name == rows.WEIGHTS and not _is_run(path) else path
    if not _is_run(run):
        if path.is_file() or (path / "config.json").exists():
            raise InputError(f"{path}: neither a weight store nor a run directory")
        return Whereabouts(store)
    facts = read_facts(run)
    if not (train := facts.config.get("train")):
        raise InputError(f"{run}: this run does not train, so it has no weights")
    checkpoints = Checkpoints(run, keep=None)
    step = checkpoints.newest()
    return Whereabouts(
        store_within(train.get("weights", {}).get("store"), run, facts.id),
        (step, checkpoints.path(step)) if step else None,
    )


def _is_run(path: Path) -> bool:
    return (path / rows.RUN).is_file()
