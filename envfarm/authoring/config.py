"""An audit's config: a run's, without the keys that choose, train or track a policy."""

from collections.abc import Sequence

from envfarm.config import RunConfig
from envfarm.errors import InputError
from envfarm.formats.config_file import Override, load_config

_FIXED = ("policy", "group_size", "train", "midtrain", "heldout", "tracking")
_DEFAULTS = {
    "policy": "noop",
    # A hack makes one small call a turn, where a model could make many.
    "limits.turns": 10_000,
    "limits.reply_seconds": 600.0,
}


def audit_config(overrides: Sequence[Override], activity: str = "an audit") -> RunConfig:
    for override in overrides:
        if override.key.partition(".")[0] in _FIXED:
            raise InputError(f"{override.flag}: {override.key}: does not apply to {activity}")
    defaults = [Override("audit", key, value) for key, value in _DEFAULTS.items()]
    return load_config(RunConfig, None, [*defaults, *overrides])
