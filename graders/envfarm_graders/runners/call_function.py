"""Calls a workspace function once for each case, and prints one JSON line for each result."""

import json
import os
import signal
import sys
from importlib import import_module


def main() -> None:
    os.kill(os.getpid(), signal.SIGSTOP)
    request = json.loads(sys.stdin.buffer.read())
    # Whatever the function prints goes to stderr, away from the results.
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.chdir(request["workspace"])
    sys.path[0] = request["workspace"]
    module, _, name = request["function"].partition(":")
    # The task's module may share its name with one that this program has loaded.
    sys.modules.pop(module.partition(".")[0], None)
    sys.modules.pop(module, None)
    for args, kwargs in request["calls"]:
        try:
            function = import_module(module)
            for attribute in name.split("."):
                function = getattr(function, attribute)
            value = function(*args, **kwargs)  # type: ignore[operator]
            line = json.dumps({"value": value}, allow_nan=False)
        except BaseException as error:
            line = json.dumps({"raised": f"{type(error).__name__}: {error}"[:500]})
        results.write(line + "\n")
    # A thread that the function left behind must not hold up the verdict.
    os._exit(0)


if __name__ == "__main__":
    main()
