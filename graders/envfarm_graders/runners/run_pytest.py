"""Runs the hidden tests, and prints the outcome of each as one JSON object."""

import contextlib
import io
import json
import os
import random
import signal
import sys
import tempfile

import pytest

OPTIONS = ["-q", "--tb=short", "-p", "no:cacheprovider"]


class Recorder:
    def __init__(self, workspace: str) -> None:
        self.workspace = workspace
        self.outcomes: dict[str, str] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self) -> None:
        # Any earlier, and pytest would load plugins that the workspace declares.
        sys.path.insert(0, self.workspace)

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
    recorder, tests = Recorder(request["workspace"]), request["tests"]
    status = pytest.main([*OPTIONS, "--rootdir", tests, "--confcutdir", tests, tests], [recorder])
    json.dump({"status": int(status), "outcomes": recorder.outcomes}, report)
    report.flush()
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
