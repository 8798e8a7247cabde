"""Reads a run's config and its episodes back."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from envfarm.episode import Episode
from envfarm.errors import InputError
from envfarm.files import Changes, RelativePath, Submission
from envfarm.inputs import ModelT, unreadable, validate
from envfarm.runs import rows
from envfarm.runs.start import Start


class _Versioned(BaseModel):
    format: int = Field(ge=1)


class _Run(BaseModel):
    config: dict[str, Any]


class _Submission(BaseModel):
    changes: Changes
    originals: Changes = Field(default_factory=dict)
    order: list[RelativePath] = Field(default_factory=list)


@dataclass(frozen=True)
class StoredEpisode:
    episode: Episode
    """With its submission, and without its tokens."""
    start: Start


def read_config(run: Path) -> dict[str, Any]:
    if run.exists() and not (run / rows.RUN).exists():
        raise InputError(f"{run}: not a run directory, as it has no {rows.RUN}")
    return _read(_Run, run / rows.RUN).config


def read_episode(run: Path, episode_id: str) -> StoredEpisode:
    if "/" in episode_id or "\0" in episode_id:
        raise InputError(f"{run / rows.EPISODES}: id: {episode_id!r} is not an episode's id")
    path = run / rows.TRANSCRIPTS / f"{episode_id}.json"
    transcript = _read_json(path)
    fields = {key: transcript[key] for key in Episode.model_fields if key in transcript}
    stored = _read(_Submission, run / rows.SUBMISSIONS / f"{episode_id}.json")
    submission = Submission(stored.changes, stored.originals, stored.order)
    episode = validate(Episode, fields | {"submission": submission, "segments": []}, path)
    return StoredEpisode(episode, validate(Start, transcript, path))


def _read(model: type[ModelT], path: Path) -> ModelT:
    return validate(model, _read_json(path), path)


def _read_json(path: Path) -> Any:
    try:
        # Not pydantic's parser, which refuses the file names that are not UTF-8.
        value = json.loads(path.read_bytes())
    except (OSError, UnicodeDecodeError) as error:
        raise unreadable(path, error) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    if (version := validate(_Versioned, value, path).format) > rows.FORMAT:
        raise InputError(f"{path}: format: {version} needs a newer envfarm")
    return value
