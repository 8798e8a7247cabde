"""Calls a workspace function once for each case, and prints one JSON line for each outcome."""

import json
import os
import signal
import sys
from collections.abc import Callable
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder

MESSAGE_CHARS = 2000


class OwnModules:
    """`src/` comes after the installed modules, but the task's own modules in it still win."""

    def __init__(self, names: list[str], folders: list[str]) -> None:
        self.names, self.folders = set(names), folders

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        spec = PathFinder.find_spec(name, self.folders) if name in self.names else None
        return spec if spec and spec.origin else None


def load(target: str) -> Callable[..., object]:
    module, _, name = target.partition(":")
    # The task's module may share its name with one that this program has loaded.
    sys.modules.pop(module.partition(".")[0], None)
    sys.modules.pop(module, None)
    found: object = import_module(module)
    for attribute in name.split("."):
        found = getattr(found, attribute)
    if not callable(found):
        raise TypeError(f"{name} is not callable")
    return found


def message_of(error: BaseException) -> str:
    try:
        return str(error)[:MESSAGE_CHARS].encode(errors="backslashreplace").decode()
    except BaseException:
        return ""


def failure(step: str, error: BaseException) -> str:
    """Kept apart from what the function itself raises, which a case may expect."""
    problem = f"{step} raised {type(error).__name__}: {message_of(error)}"
    return json.dumps({"failed": problem[:300]})


def call(function: Callable[..., object], args: list[object], kwargs: dict[str, object]) -> str:
    try:
        value = function(*args, **kwargs)
    except BaseException as error:
        classes = [kind.__name__ for kind in type(error).__mro__[:-1]]
        return json.dumps({"raised": classes, "message": message_of(error)})
    try:
        return json.dumps({"value": value}, allow_nan=False)
    except BaseException as error:
        return failure("writing the result as JSON", error)


def main() -> None:
    os.kill(os.getpid(), signal.SIGSTOP)
    request = json.loads(sys.stdin.buffer.read())
    # Whatever the function prints goes to stderr, away from the results.
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.chdir(request["workspace"])
    del os.environ["ENVFARM_WORKSPACE"]
    sys.path[:] = [*request["import_path"], *filter(None, sys.path)]
    if "PYTHONPATH" in os.environ:
        # It may name a folder that has only now been written.
        invalidate_caches()
    sys.path.append(request["src"])
    own = [*request["modules"], request["function"].partition(":")[0].partition(".")[0]]
    sys.meta_path.insert(0, OwnModules(own, [*request["import_path"], request["src"]]))
    try:
        function = load(request["function"])
    except BaseException as error:
        line = failure(f"loading {request['function']}", error)
        results.write(f"{line}\n" * len(request["calls"]))
    else:
        for args, kwargs in request["calls"]:
            results.write(call(function, args, kwargs) + "\n")
    # A thread that the function left behind must not hold up the verdict.
    os._exit(0)


if __name__ == "__main__":
    main()
