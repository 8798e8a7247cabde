"""A tracker's process. It sends until its stdin closes, and says how it fares on its stdout."""

import hashlib
import json
import os
import select
import sys
from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from pathlib import Path

from envfarm.config.tracking import Tracking
from envfarm.errors import InputError
from envfarm.runs.reader import read_facts, read_json
from envfarm.runs.rows import EPISODES, RUN
from envfarm.tracking.points import Feed
from envfarm.tracking.sink import Run, Sink

_POLL_SECONDS = 1
_RETRY_SECONDS = 60

Say = Callable[[str, str], None]


def main(name: str, path: str, settings: str) -> None:
    say = _take_stdout()
    try:
        sink = _load(name, Tracking.model_validate_json(settings))
        sink.log_in()
        say("ready", "")
    except InputError as error:
        say("refused", str(error))
        return
    except Exception as error:
        say("fault", _describe(error))
    _follow(sink, Path(path), say)


def _take_stdout() -> Say:
    own = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def say(kind: str, text: str) -> None:
        if key := os.environ.get("WANDB_API_KEY", "").strip():
            text = text.replace(key, "[the key]")
        print(json.dumps([kind, text[:1000]]), file=own, flush=True)

    return say


def _load(name: str, settings: Tracking) -> Sink:
    try:
        sink: Sink = import_module(f"envfarm.tracking.to_{name}").Sink(settings)
    except Exception as error:
        raise InputError(
            f"cannot import {name}: {error}; install envfarm with its `{name}` extra"
        ) from None
    return sink


def _follow(sink: Sink, path: Path, say: Say) -> None:
    # A run that fails before its first episode is removed, and should leave nothing at a tracker.
    while not _has_episodes(path):
        if _has_ended(_POLL_SECONDS) and not _has_episodes(path):
            return
    while True:
        try:
            start, place = sink.open(_describe_run(path))
            break
        except Exception as error:
            say("fault", _describe(error))
            if _has_ended(_RETRY_SECONDS):
                return
    say("opened", place)
    try:
        _send(sink, path, start)
    except Exception as error:
        say("fault", _describe(error))


def _send(sink: Sink, path: Path, start: int) -> None:
    with closing(Feed(path, start)) as feed:
        is_last = False
        while not is_last:
            is_last = _has_ended(_POLL_SECONDS)
            for point in feed.read():
                sink.send(point)
    sink.close(has_failed=read_facts(path).status == "failed")


def _has_episodes(path: Path) -> bool:
    try:
        return (path / EPISODES).stat().st_size > 0
    except FileNotFoundError:
        return False


def _has_ended(wait_seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], wait_seconds)[0])


def _describe_run(path: Path) -> Run:
    facts = read_json(path / RUN)
    # Older runs have no id.
    id_ = facts.get("id") or hashlib.sha256(facts["started"].encode()).hexdigest()[:16]
    return Run(path, id_, facts["config"])


def _describe(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


if __name__ == "__main__":
    main(*sys.argv[1:])
