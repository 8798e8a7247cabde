"""Reads a run's config and its episodes back."""

import json
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from envfarm.episode import Episode, Segment
from envfarm.errors import InputError
from envfarm.files import Changes, RelativePath, Submission
from envfarm.inputs import ModelT, explain, unreadable, validate
from envfarm.policy.service import Spending
from envfarm.runs import rows
from envfarm.runs.episode_files import files_of
from envfarm.runs.origin import Checksum
from envfarm.runs.prompts import SHARED, Reference, SharedFile
from envfarm.runs.start import Start

_SEGMENTS = TypeAdapter(list[Segment])


class _Versioned(BaseModel):
    format: int = Field(ge=1)


class Facts(BaseModel):
    """What is read back of `run.json`."""

    config: dict[str, Any]
    id: str = ""
    versions: dict[str, str] = Field(default_factory=dict)
    status: str = "running"
    stop_reason: str | None = None
    seconds: float = 0.0
    policy_usage: Spending | None = None
    model_usage: dict[str, dict[str, int]] = Field(default_factory=dict)
    origin: dict[str, Checksum] = Field(default_factory=dict)
    agent_image: str | None = None
    """A digest of the files that `harness.agent.image` names."""
    resumes: list[dict[str, Any]] = Field(default_factory=list)
    retry_errors: bool = False
    """It failed, and its resume has yet to withdraw the errors."""
    pruned: bool = False


class _Submission(BaseModel):
    changes: Changes
    originals: Changes = Field(default_factory=dict)
    order: list[RelativePath] = Field(default_factory=list)


class _Shown(BaseModel):
    instruction: str = ""
    contexts: list[dict[str, Any]] = Field(default_factory=list)


@dataclass(frozen=True)
class StoredEpisode:
    episode: Episode
    start: Start
    instruction: str


def read_facts(run: Path) -> Facts:
    if run.exists() and not (run / rows.RUN).exists():
        raise InputError(f"{run}: not a run directory, as it has no {rows.RUN}")
    return _read(Facts, run / rows.RUN)


def read_episode(run: Path, episode_id: str, *, with_tokens: bool = False) -> StoredEpisode:
    """With its submission."""
    stored = read_transcript(run, episode_id, with_tokens=with_tokens)
    parts = _read(_Submission, files_of(run, episode_id)[1])
    submission = Submission(parts.changes, parts.originals, parts.order)
    return replace(stored, episode=stored.episode.model_copy(update={"submission": submission}))


def read_transcript(run: Path, episode_id: str, *, with_tokens: bool = False) -> StoredEpisode:
    """Without its submission. The episode of an older run has no `contexts`."""
    if "/" in episode_id or "\0" in episode_id:
        raise InputError(f"{run / rows.EPISODES}: id: {episode_id!r} is not an episode's id")
    path, *_ = files_of(run, episode_id)
    transcript = read_json(path)
    fields = {key: transcript[key] for key in Episode.model_fields if key in transcript}
    shown = validate(_Shown, transcript, path)
    contexts = [_resolved(context, run, path) for context in shown.contexts]
    segments = _segments(fields.get("segments", []), path) if with_tokens else []
    episode = validate(Episode, fields | {"contexts": contexts, "segments": segments}, path)
    return StoredEpisode(episode, validate(Start, transcript, path), shown.instruction)


def _resolved(context: dict[str, Any], run: Path, path: Path) -> dict[str, Any]:
    elsewhere = (key for key in SHARED if isinstance(context.get(key), dict))
    files = {key: validate(Reference, context[key], path).file for key in elsewhere}
    return context | {key: _shared(run / file) for key, file in files.items()}


@lru_cache(maxsize=64)
def _shared(path: Path) -> object:
    """Its name is the digest of its content, so it never changes."""
    return _read(SharedFile, path).value


def _segments(stored: object, path: Path) -> list[Segment]:
    try:
        # As JSON, in which the routes are base64.
        return _SEGMENTS.validate_json(json.dumps(stored))
    except ValidationError as error:
        raise InputError(f"{path}: {explain(Segment, error, 'segments')}") from None


def _read(model: type[ModelT], path: Path) -> ModelT:
    return validate(model, read_json(path), path)


def read_json(path: Path) -> Any:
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
