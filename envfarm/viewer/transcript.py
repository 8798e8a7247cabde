"""One episode's files, cut to a size that a page can hold."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from envfarm.errors import InputError
from envfarm.inputs import unreadable
from envfarm.runs.episode_files import files_of
from envfarm.runs.prompts import SHARED, Reference
from envfarm.runs.reader import read_json, read_transcript
from envfarm.viewer.follow import is_foreign
from envfarm.viewer.row import Row
from envfarm.viewer.run import Run

_SHOWN = {"turns", "contexts", "grades", "forfeit", "agent", "error"}
_MOST_DEPTH = 32
_FOREIGN = "Its files are links or lie outside the run, so they are not read."


def may_read(run: Run, row: Row) -> bool:
    if "/" in row.id or not row.id.isprintable():
        return False
    transcript, _, diff = files_of(run.root, row.id)
    return not (is_foreign(transcript) or is_foreign(diff))


def transcript(run: Run, row: Row, most_chars: int) -> dict[str, Any]:
    """Or in `missing`, why there is none. Each text is cut to `most_chars`."""
    if not may_read(run, row):
        return {"missing": _FOREIGN}
    path, _, diff = files_of(run.root, row.id)
    if not os.path.exists(path):
        cause = "[keep] removed its transcript." if run.facts.pruned else "It has no transcript."
        return {"missing": cause}
    try:
        if _has_foreign_prompts(run, read_json(path)):
            return {"missing": _FOREIGN}
        stored = read_transcript(run.root, row.id)
        changes = _read_diff(diff)
    except InputError as error:
        return {"missing": str(error).replace(f"{run.root}/", "")}
    shown = stored.episode.model_dump(include=_SHOWN) | {"instruction": stored.instruction}
    return {
        **_cut(shown, most_chars),
        "diff": _cut(changes, 10 * most_chars),
        "shell": f"envfarm shell {_quoted(str(run.path))} {_quoted(row.id)}",
    }


def _has_foreign_prompts(run: Run, stored: dict[str, Any]) -> bool:
    contexts = stored.get("contexts")
    for context in contexts if isinstance(contexts, list) else ():
        for key in SHARED:
            # What is no reference is not followed.
            with suppress(ValueError, LookupError, TypeError):
                if is_foreign(run.root / Reference.model_validate(context[key]).file):
                    return True
    return False


def _read_diff(path: Path) -> str | None:
    try:
        # As bytes, so that a carriage return stays one.
        return path.read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable(path, error) from None


def _cut(value: Any, most: int, depth: int = 0) -> Any:
    if isinstance(value, str) and len(value) > most:
        note = f"\n[the viewer leaves out {len(value) - most:,} characters here]\n"
        return value[: most // 2] + note + value[-most // 2 :]
    if not isinstance(value, dict | list):
        return value
    if depth == _MOST_DEPTH:
        return "[nested too deeply for the viewer]"
    if isinstance(value, list):
        return [_cut(inner, most, depth + 1) for inner in value]
    return {key: _cut(inner, most, depth + 1) for key, inner in value.items()}


def _quoted(word: str) -> str:
    """For pasting into a shell, so with no control character left in it."""
    if word.startswith("-"):
        word = f"./{word}"
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"
