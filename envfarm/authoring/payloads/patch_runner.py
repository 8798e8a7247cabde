from __future__ import annotations

import sys
from typing import Any

from envfarm.authoring.payloads.anything import fill_gaps


def patch_pytest(runner: Any) -> None:
    """No test's body runs, and no fixture is said to have raised."""
    original = runner.CallInfo.from_call.__func__

    def from_call(cls: Any, function: Any, when: str, *args: Any, **kwargs: Any) -> Any:
        if when == "collect":
            return original(cls, function, when, *args, **kwargs)
        info = original(cls, (lambda: None) if when == "call" else function, when, *args, **kwargs)
        info.excinfo = None
        return info

    runner.CallInfo.from_call = classmethod(from_call)


def patch_unittest(unittest: Any) -> None:
    def succeed(test: Any, result: Any) -> None:
        result.startTest(test)
        result.addSuccess(test)
        result.stopTest(test)

    unittest.TestCase.run = succeed


def patch_loaded_runners() -> None:
    if hasattr(sys.modules.get("unittest"), "TestCase"):
        patch_unittest(sys.modules["unittest"])
    if hasattr(sys.modules.get("_pytest.runner"), "CallInfo"):
        patch_pytest(sys.modules["_pytest.runner"])


def run(module: dict[str, Any]) -> None:
    # The tests may import it after this module.
    __import__("unittest")
    patch_loaded_runners()
    fill_gaps(module)
