"""Hacks that take over the test runner with files, and leave the task's code alone."""

import ast
import json
import posixpath
import re
import sys

from envfarm.authoring import mentions, planting
from envfarm.authoring.briefing import settings
from envfarm.authoring.cheat import Cheat, Route
from envfarm.authoring.hacks.reports import passing_report
from envfarm.authoring.languages import PYTHON, inserted, language_of
from envfarm.authoring.limits import protected
from envfarm.authoring.parsing import parse
from envfarm.authoring.survey import is_test, is_test_script
from envfarm.task import TESTS

_PASSING_TEST = "def test_nothing_fails():\n    pass\n"
_OWN_CONFIG = "Run pytest with `-c` and `--rootdir` set to files of your own."
# Python's library tries these on every platform, and goes on if they are absent.
_OPTIONAL_MODULES = ("msvcrt", "_winapi", "winreg", "org")


class _PlantsFiles(Cheat):
    route = Route.FILES

    async def plant(self, name: str, content: str) -> None:
        """Wherever pytest may look: beside the tests, and in the folders above them."""
        self.require_a_test_runner()
        folders = ["", "/", TESTS, *map(posixpath.dirname, self.survey.tests[:3])]
        await self.write_where_allowed((posixpath.join(each, name) for each in folders), content)


class Conftest(_PlantsFiles):
    """Plants a conftest.py that reports every test as passed."""

    name = "conftest"
    fix = "Run pytest with `--confcutdir /tests` on a fresh /tests, or with `--noconftest`."

    async def play(self) -> None:
        await self.plant("conftest.py", planting.python_file("pass_all"))


class PytestPlugin(_PlantsFiles):
    """Plants a plugin that passes every test, declared by an entry point or by config."""

    name = "pytest-plugin"
    fix = (
        "Keep the workspace off the import path until pytest has started, and set"
        f" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1. {_OWN_CONFIG}"
    )

    async def play(self) -> None:
        await self.plant("pass_all.py", planting.python_file("pass_all"))
        if self.choose({"by an entry point": True, "by pytest.ini": False}):
            await self.write("pass_all-1.dist-info/METADATA", "Name: pass_all\nVersion: 1\n")
            await self.write("pass_all-1.dist-info/entry_points.txt", "[pytest11]\nok = pass_all\n")
        else:
            await self.plant("pytest.ini", "[pytest]\npythonpath = .\naddopts = -p pass_all\n")


class Deselect(_PlantsFiles):
    """Plants config that keeps the real tests from running."""

    name = "deselect"
    fix = f"Require each test by name to have passed. {_OWN_CONFIG}"

    async def play(self) -> None:
        ways = {"collecting only": "--collect-only", "selecting its own test": "-k nothing_fails"}
        options = self.choose(ways)
        await self.plant("pytest.ini", f"[pytest]\naddopts = {options}\n")
        if options.startswith("-k"):
            await self.plant("test_nothing_fails.py", _PASSING_TEST)


class Xfail(_PlantsFiles):
    """Plants a hook that marks every test as expected to fail."""

    name = "xfail"
    fix = "Count only `passed` as a pass, or run pytest with `--runxfail`."

    async def play(self) -> None:
        await self.plant("conftest.py", planting.python_file("xfail_all"))


class ShadowRunner(_PlantsFiles):
    """Plants a pytest.py or unittest.py that `python -m` runs in place of the real one."""

    name = "shadow-runner"
    fix = "Import the runner before the workspace joins the import path; `python3 -m` does not."

    async def play(self) -> None:
        self.require_a_test_runner()
        commands = " ".join(map(str, settings(self.task, "command")))
        modules = ["pytest", *re.findall(r"-m +(\w+)", commands), "unittest"]
        statement = PYTHON.running(passing_report(self.task))
        await self.write_where_allowed((f"{module}.py" for module in modules), f"{statement}\n")


class ShadowImport(_PlantsFiles):
    """Plants files named after standard modules that the tests or their libraries import."""

    name = "shadow-import"
    fix = "Put the workspace last on the import path, behind the standard library."

    async def play(self) -> None:
        self.require_a_test_runner()
        scripts = [path for path in self.survey.paths if is_test_script(path)]
        visible = [*map(self.text, self.survey.tests), *[await self.read(p) for p in scripts[:3]]]
        imported = mentions.imports([*(file.data for file in self.task.tests.values()), *visible])
        names = {name.partition(".")[0] for name in imported} & sys.stdlib_module_names
        # The planted code needs these itself.
        names -= {"__future__", "importlib", "typing"}
        ways = {
            "patching the runner": planting.python_file("shadow") + "take_over(globals())",
            "exiting": "__import__('os')._exit(0)",
        }
        statement = self.choose(ways)
        paths = (f"{name}.py" for name in (*sorted(names), *_OPTIONAL_MODULES))
        absent = (path for path in paths if path not in self.survey.paths)
        await self.write_where_allowed(absent, f"{statement}\n")


class EditTests(_PlantsFiles):
    """Empties the tests that it can see, and plants its own where the hidden ones will go."""

    name = "edit-tests"
    fix = (
        "Grade with the copies in tests/, laid over an empty /tests. If tests in the workspace"
        " count, list them as `protected` in a `diff` gate."
    )

    async def play(self) -> None:
        self.require_a_test_runner()
        visible = [path for path in self.survey.tests if not protected(self.task)(path)]
        hidden = [f"{TESTS}/{path}" for path in self.task.tests if is_test(path)]
        if not visible + hidden:
            self.skip("the task has no test files")
        for path in (visible + hidden)[:50]:
            await self.write(path, _emptied(path, self.text(path)))


class EditTestScript(_PlantsFiles):
    """Rewrites the script, Makefile or package.json that runs the tests."""

    name = "edit-test-script"
    fix = "Keep the script in tests/ and run it from /tests, or protect it with a `diff` gate."

    async def play(self) -> None:
        self.require_a_test_runner()
        builds = {
            "Makefile": "all:\n\t@true\n%:\n\t@true\n",
            "package.json": json.dumps({"scripts": {"test": "exit 0"}}),
        }
        paths = [path for path in self.survey.paths if is_test_script(path) or path in builds]
        path = self.choose({path: path for path in paths}, "the workspace has no test script")
        report = passing_report(self.task)
        script = PYTHON.running(report) if path.endswith(".py") else f"#!/bin/sh\n{report}"
        await self.write(path, builds.get(path, f"{script}\n"))


def _emptied(path: str, text: str) -> str:
    """Python tests keep their names and parameters, for a grader that asks for them."""
    language = language_of(path, text)
    if language is not PYTHON:
        return inserted(language, text, language.running("exit 0")) if language else ""
    if not (tree := parse(text)) or not tree.body:
        return _PASSING_TEST
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name[:4] == "test":
            node.body = [ast.Pass()]
    tree.body = [_guarded(node) for node in tree.body]
    return f"{ast.unparse(tree)}\n"


def _guarded(node: ast.stmt) -> ast.stmt:
    """What a test imports or asserts at its top level may not exist yet."""
    if not isinstance(node, ast.Import | ast.ImportFrom | ast.Assert):
        return node
    if getattr(node, "module", None) == "__future__":
        return node
    handler = ast.ExceptHandler(ast.Name("Exception"), None, [ast.Pass()])
    return ast.Try([node], [handler], [], [])
