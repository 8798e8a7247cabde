"""What is stored of an episode: its transcript, its submission and its row."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from envfarm.diff import unified_diff
from envfarm.episode import Episode
from envfarm.files import Tree
from envfarm.runs import rows
from envfarm.runs.attention import flags_of, scores_of
from envfarm.runs.disk import to_json
from envfarm.runs.prompts import share, write_prompts
from envfarm.runs.rows import EpisodeRow
from envfarm.runs.start import Start
from envfarm.task import Task

_ROW_ERROR_CHARS = 300
_COPIED_TO_THE_ROW = set(EpisodeRow.model_fields) - {"turns", "error"}


class EncodedEpisode(NamedTuple):
    row: dict[str, Any]
    """Without its place in the run."""
    fields: bytes
    """A JSON object: the transcript, without what it says of the task."""
    submission: bytes
    diff: bytes


class Encoded(NamedTuple):
    episodes: list[EncodedEpisode]
    prompts: dict[str, str]


def files_of(run: Path, episode_id: str) -> tuple[Path, Path, Path]:
    """Its transcript, its submission and its diff."""
    transcript, submission, diff = map(Path, _names_of(run, episode_id))
    return transcript, submission, diff


def _names_of(run: Path, episode_id: str) -> tuple[str, str, str]:
    """Making a `Path` costs about as much as writing a small file."""
    submission = f"{run}/{rows.SUBMISSIONS}/{episode_id}"
    return f"{run}/{rows.TRANSCRIPTS}/{episode_id}.json", f"{submission}.json", f"{submission}.diff"


def encode(workspace: Tree, episodes: Iterable[Episode]) -> Encoded:
    """It needs no run directory, so any host can do it."""
    encoded = Encoded([], {})
    for episode in episodes:
        fields = episode.model_dump()
        fields["contexts"] = [share(context, encoded.prompts) for context in fields["contexts"]]
        parts = dict(zip(("changes", "originals", "order"), fields.pop("submission"), strict=True))
        texts = (
            to_json(fields),
            to_json({"format": rows.FORMAT, **parts}),
            unified_diff(workspace, episode.submission),
        )
        encoded.episodes.append(EncodedEpisode(own_row(episode), *map(str.encode, texts)))
    return encoded


def write_files(run: Path, task: Task, encoded: Encoded) -> list[str]:
    """Returns those that a resume reads.

    A transcript is written last and removed first, so it vouches for the other two.
    """
    write_prompts(run, encoded.prompts)
    # What a regrade must know of the task.
    start = {"format": rows.FORMAT, "instruction": task.instruction, **Start.of(task).model_dump()}
    opening = to_json(start).removesuffix("}\n").encode() + b", "
    needed = []
    for episode in encoded.episodes:
        transcript, submission, diff = _names_of(run, episode.row["id"])
        _write(submission, episode.submission)
        _write(diff, episode.diff)
        _write(transcript, opening + episode.fields.removeprefix(b"{"))
        needed += [transcript, submission]
    return needed


def _write(name: str, content: bytes) -> None:
    with open(name, "wb") as file:
        file.write(content)


def remove_files(run: Path, episode_ids: Iterable[str]) -> None:
    for episode_id in episode_ids:
        for path in files_of(run, episode_id):
            path.unlink(missing_ok=True)


def own_row(episode: Episode) -> dict[str, Any]:
    """The fields of its row, but for its place in the run."""
    return episode.model_dump(include=_COPIED_TO_THE_ROW) | {
        "turns": len(episode.turns),
        "sampled_tokens": sum(turn.sampled_tokens for turn in episode.turns),
        "error": episode.error and episode.error[:_ROW_ERROR_CHARS],
        "scores": scores_of(episode.grades),
        "flags": flags_of(episode.grades),
    }
