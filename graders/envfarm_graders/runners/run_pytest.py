"""Runs the hidden tests, and prints the result of each as one compressed JSON object.

Arguments: the workspace, the tests' folder, and `plain` if that has no config or conftest.py.
It gets as far into a pytest session as it can without the tests, and stands by there.
"""

import contextlib
import gc
import io
import json
import opcode
import os
import random
import signal
import sys
import tempfile
import zlib
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import FrameType

import pytest

OPTIONS = ["-q", "-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
REHEARSAL = "def test_passes(tmp_path): assert [1] == [1]\ndef test_fails(): assert [1] == [2]\n"
MESSAGE_CHARS = 300
# With more messages than this, a report might outgrow a command's output.
MOST_MESSAGES = 1000


class WorkspaceImports:
    """Makes the workspace importable, behind the installed modules.

    So a planted `sqlite3.py` shadows nothing. The modules that the task itself names are the
    exception: its `calendar.py` wins over the standard one, even if pytest has loaded that.
    """

    def __init__(self, workspace: str, own_modules: list[str]) -> None:
        self.workspace = workspace
        self.own = set(own_modules)
        self.libraries = tuple(sys.path)
        self.clashes = {name for name in own_modules if name in sys.modules or find_spec(name)}

    def install(self) -> None:
        sys.path.append(self.workspace)
        sys.meta_path.insert(0, self)
        if self.clashes:
            for name in [name for name in sys.modules if name.partition(".")[0] in self.clashes]:
                del sys.modules[name]

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name in self.clashes:
            if spec := PathFinder.find_spec(name, [self.workspace]):
                return spec
        elif path or name in self.own or not self.is_planted_for_a_library(name):
            return None
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def is_planted_for_a_library(self, name: str) -> bool:
        """Libraries try modules that may be absent, such as `msvcrt`. That must run nothing."""
        if name in sys.builtin_module_names or not PathFinder.find_spec(name, [self.workspace]):
            return False
        if PathFinder.find_spec(name, list(self.libraries)):
            return False
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        if not (frame and frame.f_code.co_filename.startswith(("<frozen", *self.libraries))):
            return False
        return frame.f_code.co_code[frame.f_lasti] == opcode.opmap["IMPORT_NAME"]


class Recorder:
    def __init__(self) -> None:
        self.results: dict[str, tuple[str, str]] = {}
        self.collected_all = True
        self.listed: set[str] = set()
        self.messages = 0

    def is_required(self, test: str) -> bool:
        stem = test.partition("[")[0]
        levels = (stem[:end] for end, char in enumerate(stem) if char in ":/")
        return not self.listed or not self.listed.isdisjoint((test, stem, *levels))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.collected_all = False
            self.results[report.nodeid] = f"{report.outcome} on import", self.message(report)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self.is_required(item.nodeid):
            self.results[item.nodeid] = "not run", ""

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if self.is_required(item.nodeid)]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        outcome = "xfail" if report.skipped and hasattr(report, "wasxfail") else report.outcome
        is_news = outcome != "passed" or report.when == "call"
        if is_news and self.results.get(report.nodeid, "?")[0] in ("not run", "passed"):
            self.results[report.nodeid] = outcome, "" if report.passed else self.message(report)

    def message(self, report: pytest.CollectReport | pytest.TestReport) -> str:
        self.messages += 1
        if self.messages > MOST_MESSAGES:
            return ""
        if isinstance(report.longrepr, tuple):
            text = report.longrepr[2]
        elif crash := getattr(report.longrepr, "reprcrash", None):
            text = crash.message
        else:
            text = report.longreprtext.rpartition("\n")[2].removeprefix("E ")
        return text.strip()[:MESSAGE_CHARS].encode(errors="replace").decode()


class Session:
    """The plugin that stands by, and then takes the host's request."""

    def __init__(self, workspace: str, tests: str, is_plain: bool) -> None:
        self.workspace, self.tests, self.is_plain = workspace, tests, is_plain
        # pytest will take over both, and whatever a test prints must stay out of the report.
        self.request, self.report = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self.recorder = Recorder()

    def stand_by(self) -> list[str]:
        """Returns the paths to collect."""
        # Spares each clone from copying the pages that the collector would touch.
        gc.freeze()
        os.kill(os.getpid(), signal.SIGSTOP)
        random.seed()
        request = json.loads(self.request.read())
        self.imports = WorkspaceImports(self.workspace, request["modules"])
        self.recorder.listed = set(request["listed"])
        return self.paths_to_collect()

    def paths_to_collect(self) -> list[str]:
        paths = {name.partition("::")[0] for name in self.recorder.listed}
        outermost = (p for p in paths if paths.isdisjoint(p[:i] for i in self.slashes(p)))
        return [f"{self.tests}/{path}" for path in sorted(outermost)] or [self.tests]

    @staticmethod
    def slashes(path: str) -> Iterator[int]:
        return (index for index, char in enumerate(path) if char == "/")

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_parse(self, args: list[str]) -> None:
        if not self.is_plain:
            self.paths = self.stand_by()

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self) -> None:
        # Any earlier, and pytest would load plugins that the workspace declares.
        if not self.is_plain:
            self.imports.install()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        if self.is_plain:
            self.paths = self.stand_by()
            self.imports.install()
        session.config.args = self.paths

    def run(self) -> None:
        folders = ["--rootdir", self.tests, "--confcutdir", self.tests, self.tests]
        status = pytest.main([*OPTIONS, *folders], [self, self.recorder])
        results, collected_all = self.recorder.results, self.recorder.collected_all
        report = {"status": int(status), "results": results, "collected_all": collected_all}
        self.report.write(zlib.compress(json.dumps(report).encode(), 1))
        self.report.flush()
        sys.stdout.flush()


def rehearse() -> None:
    """Loads all of pytest while there is no submission to shadow it."""
    path, finders = list(sys.path), list(sys.meta_path)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        with open(f"{folder}/test_rehearsal.py", "w") as file:
            file.write(REHEARSAL)
        pytest.main([*OPTIONS, "--basetemp", f"{folder}/tmp", folder])
    sys.path[:], sys.meta_path[:] = path, finders
    sys.modules.pop("test_rehearsal", None)


def main() -> None:
    workspace, tests, *plain = sys.argv[1:]
    del sys.path[0], sys.argv[1:]
    rehearse()
    os.makedirs(tests, exist_ok=True)
    os.chdir(workspace)
    Session(workspace, tests, bool(plain)).run()
    # A thread that a test left behind must not hold up the verdict.
    os._exit(0)


if __name__ == "__main__":
    main()
