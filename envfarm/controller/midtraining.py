"""Runs mid-training, into a chosen folder or into the cache."""

import logging
from importlib import metadata
from pathlib import Path

from envfarm import cache, plugins
from envfarm.config import Midtrain
from envfarm.controller.progress import Progress
from envfarm.policy.learning import Corpus, Midtrainer

_log = logging.getLogger(__name__)


async def midtrain(config: Midtrain, corpus: Corpus, out: Path, progress: Progress) -> None:
    train: Midtrainer = plugins.load("midtrainers", "mid-trainer", "next-token")
    _log.info(
        "mid-training on %d transcripts and %d texts", len(corpus.transcripts), len(corpus.texts)
    )
    with progress.stage("mid-training", config.steps) as stage:

        def on_step(step: int, loss: float) -> None:
            stage.done, stage.detail = step, f"loss {loss:.3f}"

        await train(config, corpus, out, on_step)
    _log.info("mid-training done: %s", stage.detail)


async def cached_model(config: Midtrain, corpus: Corpus, progress: Progress) -> Path:
    settings = config.model_dump(exclude={"data", "device", "threads"})
    key = cache.key(settings, corpus, _stamp(config.model), metadata.version("envfarm"))
    folder = await cache.entry(
        "models", key, lambda f: midtrain(config, corpus, f / "model", progress)
    )
    _log.info("mid-trained model: %s", folder / "model")
    return folder / "model"


def _stamp(model: str | None) -> list[tuple[str, int]]:
    """Changes when a local starting model is replaced."""
    files = sorted(Path(model).iterdir()) if model and Path(model).is_dir() else []
    return [(file.name, file.stat().st_mtime_ns) for file in files]
