"""Where the cache and the bundled data live."""

import os
from pathlib import Path


def home() -> Path:
    if chosen := os.environ.get("ENVFARM_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "envfarm"


def bundled(name: str) -> Path:
    """`images` or `tasks`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    in_wheel = package / "_bundled" / name
    return in_wheel if in_wheel.is_dir() else package.parent / name
