"""What is stored of an episode: its transcript, its submission and its row."""

from collections.abc import Iterable
from pathlib import Path

from envfarm.diff import unified_diff
from envfarm.episode import Episode
from envfarm.runs import rows
from envfarm.runs.attention import flags_of, scores_of
from envfarm.runs.disk import to_json
from envfarm.runs.prompts import share
from envfarm.runs.rows import EpisodeRow, Phase
from envfarm.runs.start import Start
from envfarm.task import Task

_ROW_ERROR_CHARS = 300


def files_of(run: Path, episode_id: str) -> tuple[Path, Path, Path]:
    """Its transcript, its submission and its diff."""
    return (
        run / rows.TRANSCRIPTS / f"{episode_id}.json",
        run / rows.SUBMISSIONS / f"{episode_id}.json",
        run / rows.SUBMISSIONS / f"{episode_id}.diff",
    )


def write_files(run: Path, task: Task, episodes: Iterable[Episode]) -> None:
    """A transcript is written last and removed first, so it vouches for the other two."""
    # What a regrade must know of the task.
    start = {"instruction": task.instruction, **Start.of(task).model_dump()}
    for episode in episodes:
        transcript, submission, diff = files_of(run, episode.id)
        fields = episode.model_dump()
        fields["contexts"] = [share(run, context) for context in fields["contexts"]]
        parts = dict(zip(("changes", "originals", "order"), fields.pop("submission"), strict=True))
        submission.write_text(to_json({"format": rows.FORMAT, **parts}))
        diff.write_bytes(unified_diff(task.workspace, episode.submission).encode())
        transcript.write_text(to_json({"format": rows.FORMAT, **start, **fields}))


def remove_files(run: Path, episode_ids: Iterable[str]) -> None:
    for episode_id in episode_ids:
        for path in files_of(run, episode_id):
            path.unlink(missing_ok=True)


def row_of(
    episode: Episode, group: str, phase: Phase, step: int | None, task_digest: str | None
) -> EpisodeRow:
    return EpisodeRow(
        **episode.model_dump(include=set(EpisodeRow.model_fields) - {"turns", "error"}),
        phase=phase,
        step=step,
        group=group,
        turns=len(episode.turns),
        sampled_tokens=sum(turn.sampled_tokens for turn in episode.turns),
        error=episode.error and episode.error[:_ROW_ERROR_CHARS],
        task_digest=task_digest,
        scores=scores_of(episode.grades),
        flags=flags_of(episode.grades),
    )
