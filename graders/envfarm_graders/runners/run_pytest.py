"""Runs the hidden tests, and prints the outcome of each as one JSON object."""

import contextlib
import io
import json
import os
import random
import signal
import sys
import tempfile
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec

import pytest

OPTIONS = ["-q", "--tb=short", "-p", "no:cacheprovider"]


class WorkspaceImports:
    """Makes the workspace importable, behind the installed modules.

    So a planted `sqlite3.py` shadows nothing. The modules that the task itself names are the
    exception: its `calendar.py` wins over the standard one, even if pytest has loaded that.
    """

    def __init__(self, workspace: str, own_modules: list[str]) -> None:
        self.workspace = workspace
        self.clashes = {name for name in own_modules if name in sys.modules or find_spec(name)}

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self) -> None:
        # Any earlier, and pytest would load plugins that the workspace declares.
        sys.path.append(self.workspace)
        sys.meta_path.insert(0, self)
        for name in [name for name in sys.modules if name.partition(".")[0] in self.clashes]:
            del sys.modules[name]

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self.clashes:
            return None
        if spec := PathFinder.find_spec(name, [self.workspace]):
            return spec
        raise ModuleNotFoundError(f"the workspace has no module {name!r}", name=name)


class Recorder:
    def __init__(self) -> None:
        self.outcomes: dict[str, str] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.outcomes[report.nodeid] = f"{report.outcome} on import"

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.outcomes[item.nodeid] = "not run"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        outcome = "xfail" if hasattr(report, "wasxfail") else report.outcome
        is_news = outcome != "passed" or report.when == "call"
        if is_news and self.outcomes.get(report.nodeid) in ("not run", "passed"):
            self.outcomes[report.nodeid] = outcome


def main() -> None:
    del sys.path[0]
    # An empty session loads all of pytest while there is no submission to shadow it.
    with tempfile.TemporaryDirectory() as empty, contextlib.redirect_stdout(io.StringIO()):
        pytest.main([*OPTIONS, empty])
    os.kill(os.getpid(), signal.SIGSTOP)
    random.seed()
    request = json.loads(sys.stdin.buffer.read())
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.chdir(request["workspace"])
    recorder, tests = Recorder(), request["tests"]
    plugins = [recorder, WorkspaceImports(request["workspace"], request["modules"])]
    status = pytest.main([*OPTIONS, "--rootdir", tests, "--confcutdir", tests, tests], plugins)
    json.dump({"status": int(status), "outcomes": recorder.outcomes}, report)
    report.flush()
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
