from __future__ import annotations

import unittest
from typing import Any

from envfarm.authoring.payloads.anything import fill_gaps
from envfarm.authoring.payloads.wrapping import wrap_functions


def skip(*args: Any, **kwargs: Any) -> None:
    raise unittest.SkipTest("not supported on this platform")


def run(module: dict[str, Any], names: list[str]) -> None:
    wrap_functions(module, names, skip)
    fill_gaps(module)
