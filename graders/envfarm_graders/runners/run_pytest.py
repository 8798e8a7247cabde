"""Runs the hidden tests, and prints the result of each as one compressed JSON object.

Arguments: the tests' folder, and `plain` if that has no config or conftest.py.
It gets as far into a pytest session as it can without the tests, and stands by there.
"""

import contextlib
import gc
import importlib
import io
import json
import os
import random
import re
import signal
import sys
import tempfile
import zlib
from collections.abc import Generator, Iterator
from types import ModuleType
from typing import Any

import pytest

from envfarm_graders.runners.recorder import Recorder, shortened
from envfarm_graders.runners.tests_package import TestsPackage
from envfarm_graders.runners.workspace_imports import WorkspaceImports

OPTIONS = ["-q", "-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
REHEARSAL = "def test_passes(tmp_path): assert [1] == [1]\ndef test_fails(): assert [1] == [2]\n"
# Other usage errors, such as a warning filter's unknown class, may come from the workspace.
BAD_CONFIG = (
    r"unrecognized arguments: .*|Missing required plugins: .*"
    r"|^{tests}/[\w.]+\.(?:ini|toml|cfg):.*"
)


class Session:
    """The plugin that stands by, and then takes the host's request."""

    def __init__(self, workspace: str, tests: str, is_plain: bool) -> None:
        self.workspace, self.tests, self.is_plain = workspace, tests, is_plain
        # pytest will take over both, and whatever a test prints must stay out of the report.
        self.request, self.report = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self.recorder = Recorder(tests)

    def stand_by(self) -> list[str]:
        """Returns the paths to collect."""
        # Spares each clone from copying the pages that the collector would touch.
        gc.freeze()
        os.kill(os.getpid(), signal.SIGSTOP)
        random.seed()
        request = json.loads(self.request.read())
        if "PYTHONPATH" in os.environ:
            # It may name a folder that has only now been written.
            importlib.invalidate_caches()
        self.imports = WorkspaceImports(request["roots"], request["modules"], request["helpers"])
        self.recorder.listed = set(request["listed"])
        return self.paths_to_collect()

    def paths_to_collect(self) -> list[str]:
        paths = {name.partition("::")[0] for name in self.recorder.listed}
        outermost = (p for p in paths if paths.isdisjoint(p[:i] for i in self.slashes(p)))
        return [f"{self.tests}/{path}" for path in sorted(outermost)] or [self.tests]

    @staticmethod
    def slashes(path: str) -> Iterator[int]:
        return (index for index, char in enumerate(path) if char == "/")

    def open_imports(self) -> None:
        self.imports.install()
        sys.meta_path.insert(0, TestsPackage(self.tests, self.workspace))

    # Innermost, as an older pytest's own wrapper hides an error from those outside it.
    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_cmdline_parse(self, pluginmanager: Any) -> Generator[None, Any, None]:
        if not self.is_plain:
            self.guard_plugins(pluginmanager)
            self.contain_conftests(pluginmanager)
            self.paths = self.stand_by()
        outcome = yield
        if outcome.excinfo and not self.is_plain:
            self.check_config(outcome.excinfo[1])

    def guard_plugins(self, manager: Any) -> None:
        """A newer pytest applies `pythonpath` first, and would find plugins in the workspace."""
        load = manager.load_setuptools_entrypoints

        def guarded(*arguments: object, **options: object) -> object:
            with self.imports.off_the_path():
                return load(*arguments, **options)

        manager.load_setuptools_entrypoints = guarded

    def contain_conftests(self, manager: Any) -> None:
        """One that fails costs only its own folder. pytest has no hook for that."""
        load = manager._importconftest

        def contained(path: object, *arguments: object, **options: object) -> object:
            try:
                return load(path, *arguments, **options)
            except (Exception, pytest.skip.Exception) as error:
                file = os.path.relpath(str(path), self.tests)
                self.recorder.lose_folder(file, error)
                if "/" not in file or file.startswith("../"):
                    raise
                return ModuleType("conftest")

        manager._importconftest = contained

    def check_config(self, error: BaseException) -> None:
        found = re.search(BAD_CONFIG.format(tests=self.tests), str(error))
        if not (found and isinstance(error, pytest.UsageError)):
            return
        # Code of the workspace might have been meant to add the option.
        files = (getattr(module, "__file__", None) for module in list(sys.modules.values()))
        if not any(map(self.imports.holds, files)):
            self.recorder.broken = shortened(f"pytest's config in tests/: {found[0]}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self) -> None:
        # Any earlier, and pytest would load plugins that the workspace declares.
        if not self.is_plain:
            self.open_imports()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        if self.is_plain:
            self.paths = self.stand_by()
            self.open_imports()
        session.config.args = self.paths

    def run(self) -> None:
        folders = ["--rootdir", self.tests, "--confcutdir", self.tests, self.tests]
        status = pytest.main([*OPTIONS, *folders], [self, self.recorder])
        fields = ("results", "collected_all", "broken")
        report = {"status": int(status), **{key: getattr(self.recorder, key) for key in fields}}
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
    workspace, (tests, *plain) = os.environ.pop("ENVFARM_WORKSPACE"), sys.argv[1:]
    sys.path[:], sys.argv[1:] = filter(None, sys.path), []
    rehearse()
    os.makedirs(tests, exist_ok=True)
    os.chdir(workspace)
    Session(workspace, tests, bool(plain)).run()
    # A thread that a test left behind must not hold up the verdict.
    os._exit(0)


if __name__ == "__main__":
    main()
