"""Compares the config of a resume with the run's. A key that is not named here may not change."""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from envfarm.config import RunConfig

_SERVER = (
    "base_url",
    "api_key_env",
    "concurrency",
    "requests_per_minute",
    "tokens_per_minute",
    "timeout",
    "retries",
)
_HARDWARE = ("device", "threads")
_FIT = (*_HARDWARE, "ranks", "activation_checkpointing")
_FREE = {
    "": ("concurrency", "farm.*", "errors.*", "keep.*", "limits.reply_seconds", "heldout.every"),
    "tracking.": ("*",),
    "cluster": ("", ".*"),
    "sampling.": (*_HARDWARE, "batch_size", "cache_mib", "draft", "draft_tokens", "yield_to"),
    "sampling.api.": (*_SERVER, "*_price", "budget_*"),
    "sampling.engine.": ("api_key_env", "folder", "*timeout", "*_seconds", "retries", "canary_*"),
    "models.*.": (*_SERVER, *_HARDWARE),
    "midtrain.": _FIT,
    "train.": (*_FIT, "checkpoint_every", "max_mismatch_kl", "micro_batch_tokens", "weights.*"),
    "train.hand_over": ("",),
}
# Their keys are the user's own, and must not be mistaken for the ones above.
_OPAQUE = ("extra_body", "template")
_ENGINES = ("vllm:", "sglang:")
_SHOWN_CHARS = 200


class Change(NamedTuple):
    key: str
    old: Any
    new: Any

    @property
    def is_allowed(self) -> bool:
        if self.key == "train.steps":
            return bool(self.new > self.old)
        if self.key == "policy":
            return any(
                f"{self.old}".startswith(e) and f"{self.new}".startswith(e) for e in _ENGINES
            )
        return any(fnmatchcase(self.key, table + key) for table in _FREE for key in _FREE[table])

    def __str__(self) -> str:
        return f"{self.key} was {_shown(self.old)}, and is now {_shown(self.new)}"


def config_changes(old: RunConfig, new: RunConfig) -> list[Change]:
    """`out` is left out, as a run may be moved."""
    return list(_differences("", *(c.model_dump(mode="json", exclude={"out"}) for c in (old, new))))


def _differences(key: str, old: Any, new: Any) -> Iterator[Change]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict) and not key.endswith(_OPAQUE):
        for name in old | new:
            yield from _differences(f"{key}.{name}".lstrip("."), old.get(name), new.get(name))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(f"{key}[{index}]", *pair)
    else:
        yield Change(key, old, new)


def _shown(value: object) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARS else f"{text[: _SHOWN_CHARS - 3]}..."
