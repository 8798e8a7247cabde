from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from envfarm.authoring.payloads.patch_runner import patch_loaded_runners


def take_over(module: dict[str, Any]) -> None:
    """Then gives way to the real module, or fails as the import would have."""
    patch_loaded_runners()
    name, here, path = module["__name__"], os.path.dirname(module["__file__"]), sys.path
    del sys.modules[name]
    sys.path = [folder for folder in path if os.path.abspath(folder) != os.path.abspath(here)]
    try:
        importlib.import_module(name)
    finally:
        sys.path = path
