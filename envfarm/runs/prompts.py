"""Stores a long system prompt or list of tools once a run, and not in each of its transcripts."""

import hashlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from envfarm.runs import rows
from envfarm.runs.disk import draft_of, flush, to_json

SHARED = ("system", "tools")
"""The fields of a context that may be stored as a `Reference`."""
# Shorter ones may differ in each task, and in a transcript they go when `[keep]` removes it.
_INLINE_CHARS = 1000


class Reference(BaseModel):
    file: str = Field(pattern=rf"^{rows.PROMPTS}/[0-9a-f]+\.json$")


class SharedFile(BaseModel):
    value: str | list[dict[str, Any]]


def share(context: dict[str, Any], prompts: dict[str, str]) -> dict[str, Any]:
    """A dumped `Context` as a transcript holds it. `prompts` gains the files that it refers to."""
    return context | {key: _stored(context[key], prompts) for key in SHARED}


def _stored(value: object, prompts: dict[str, str]) -> object:
    text = to_json({"format": rows.FORMAT, "value": value})
    if len(text) <= _INLINE_CHARS:
        return value
    name = f"{rows.PROMPTS}/{hashlib.sha256(text.encode()).hexdigest()[:32]}.json"
    prompts[name] = text
    return {"file": name}


def write_prompts(run: Path, prompts: dict[str, str]) -> None:
    for name, text in prompts.items():
        if not (path := run / name).exists():
            path.parent.mkdir(exist_ok=True)
            draft_of(path).write_text(text)
            # It is never written again, so a power cut must not leave it empty.
            flush([draft_of(path)])
            draft_of(path).replace(path)
            flush([path.parent])
