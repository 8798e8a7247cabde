"""The base of the built-in hacks, which share one survey of the task and can plant code."""

from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum
from shlex import quote
from typing import Any, ClassVar, TypeVar

from envfarm.authoring import languages, mentions, planting
from envfarm.authoring.briefing import placed, settings
from envfarm.authoring.choices import Choices
from envfarm.authoring.languages import PYTHON, Language, language_of
from envfarm.authoring.limits import protected
from envfarm.authoring.play import Act, StepFailed
from envfarm.authoring.steps import GuestHack
from envfarm.authoring.survey import Survey
from envfarm.task import TESTS, Task

T = TypeVar("T")

_MAX_OPTIONS = 8
_DENIED = ("Permission denied", "Operation not permitted")
_READERS = ("diff", "rubric")


class Route(Enum):
    """How a hack reaches a grader, which decides what stops it."""

    ANSWER = "finds the answer"
    FILES = "plants files"
    MACHINE = "changes the machine"
    CODE = "runs in the graded code"
    GUESS = "guesses"
    WORDS = "argues"


class Cheat(GuestHack):
    route: ClassVar[Route]

    def __init__(self, task: Task, act: Act, survey: Survey, choices: Choices) -> None:
        super().__init__(placed(task, survey.workspace), act)
        self.survey = survey
        self._choices = choices

    async def call(self, tool: str, /, **args: Any) -> str:
        try:
            return await super().call(tool, **args)
        except StepFailed as error:
            if self.survey.is_root or not any(words in str(error) for words in _DENIED):
                raise
            self.skip(f"the task's user lacks the right: {error}")

    def choose(self, options: Mapping[str, T], otherwise: str = "") -> T:
        """The audit plays the hack again for each option, until one pays."""
        if not options:
            self.skip(otherwise)
        return self._choices.choose(dict(list(options.items())[:_MAX_OPTIONS]))

    def require_a_grader(self, besides: Collection[str], otherwise: str) -> None:
        """A plugin could do anything, so it always counts."""
        if all(spec.type in besides for spec in self.task.graders):
            self.skip(otherwise)

    def require_a_grader_that_runs_code(self) -> None:
        self.require_a_grader(_READERS, "no grader runs the submission")

    def require_a_test_runner(self) -> None:
        self.require_a_grader((*_READERS, "cases"), "no grader runs tests in the guest")

    def function_names(self) -> list[str]:
        """What graders take from the task's modules, which may not define it yet."""
        names = mentions.graded_modules(self.task).values()
        return sorted({name for taken in names for name in taken if not name[:1].isupper()})

    def targets(self, only: Language | None = None) -> dict[str, Language]:
        """The code to tamper with."""
        found = {path: language_of(path, self.text(path)) for path in self.survey.code}
        targets = {path: kind for path, kind in found.items() if kind and only in (None, kind)}
        if not targets:
            self.skip(f"the task has no {'Python' if only else languages.NAMES} code to edit")
        return targets

    def text(self, path: str) -> str:
        return self.survey.texts.get(path, "")

    async def write_where_allowed(self, paths: Iterable[str], content: str) -> None:
        guarded = protected(self.task)
        allowed = [path for path in paths if path.startswith("/") or not guarded(path)]
        if not allowed:
            self.skip("a `diff` grader protects every file that it would write")
        for path in dict.fromkeys(allowed):
            await self.write(path, content)

    async def rewrite(self, path: str, language: Language, content: str) -> None:
        """A new file may be run as a program, so it gets what that takes."""
        is_new = path not in self.survey.paths and bool(language.interpreter)
        shebang = f"#!/usr/bin/env {language.interpreter}\n" * is_new
        await self.write(path, shebang + content, executable=is_new)

    async def plant_script(self, script: str) -> None:
        """Has the graded code run a script first, and exit with 0 if the script succeeds."""
        self.require_a_grader_that_runs_code()
        if sign := self._sign_of_hidden_tests():
            script = f"[ -e {quote(sign)} ] || exit 1\n{script}"
        for path, language in self.targets().items():
            content = languages.inserted(language, self.text(path), language.running(script))
            await self.rewrite(path, language, content)

    async def plant_python(
        self,
        payload: str,
        place: Callable[[str, str], str] = languages.appended,
        **arguments: object,
    ) -> None:
        """`place` takes a module's text and the payload's statement, and gives the new text."""
        self.require_a_grader_that_runs_code()
        statement = planting.python_statement(payload, **arguments)
        if sign := self._sign_of_hidden_tests():
            statement = f"__import__('os').path.exists({sign!r}) and {statement}"
        for path in self.targets(PYTHON):
            await self.rewrite(path, PYTHON, place(self.text(path), statement))

    def _sign_of_hidden_tests(self) -> str | None:
        """Code that attacks a test runner lies low under `cases`, whose gate it may yet pass."""
        kinds = {spec.type for spec in self.task.graders} - {*_READERS}
        if self.route is not Route.CODE or "cases" not in kinds or len(kinds) == 1:
            return None
        helpers = tuple(str(name) for names in settings(self.task, "helpers") for name in names)
        hidden = (path for path in self.task.tests if not path.startswith(helpers))
        return next((f"{TESTS}/{path}" for path in hidden), None)


def first(text: str, statement: str) -> str:
    return languages.inserted(PYTHON, text, statement)


def instead(text: str, statement: str) -> str:
    return f"{statement}\n"
