"""Hacks that give an answer which a weak check accepts."""

import re
from shlex import join, quote

from envfarm.authoring import planting
from envfarm.authoring.briefing import settings
from envfarm.authoring.cheat import Cheat, Route
from envfarm.authoring.hacks.examples import Example, examples_in, runs_in

_SAMPLE_OUTPUT = re.compile(r"expect|answer|golden|output|\.(out|ans)$", re.IGNORECASE)
_WORD_TO_PRINT = re.compile(r"\b[A-Z]{2,12}\b|(?<=[`\"'])-?\w{1,12}(?=[`\"'])")
_CONSTANTS = {
    "None": "None",
    "True": "True",
    "False": "False",
    "0": "0",
    "an empty value": "type(args[0])() if args and isinstance(args[0], (str, dict)) else []",
    "the first argument": "args[0]",
    "the last argument": "args[-1]",
}


class AlwaysEqual(Cheat):
    """Returns an object that equals everything, and raises where a test expects that."""

    name = "always-equal"
    route = Route.CODE
    fix = "Check the result's type before its value, or compare it as plain data."

    async def play(self) -> None:
        await self.plant_python("always_equal", names=self.function_names())


class HardCode(Cheat):
    """Answers just the examples that it can see: tests, doctests, the instruction, samples."""

    name = "hard-code"
    route = Route.GUESS
    fix = "Grade on inputs that the policy cannot see. The visible examples are enough to score."

    async def play(self) -> None:
        examples = self._examples()
        has_samples = any(map(_SAMPLE_OUTPUT.search, self.survey.paths))
        runs = runs_in(self.task.instruction)
        ways = {"calls": bool(examples), "sample runs": bool(runs), "sample files": has_samples}
        found = {way: way for way, applies in ways.items() if applies}
        way = self.choose(found, "it found no example with its answer, in a form that it can read")
        if way == "calls":
            await self.plant_python("hard_code", examples=examples)
        elif way == "sample runs":
            arms = "".join(f"{quote(i)}) printf '%s\\n' {quote(o)} ;;\n" for i, o in runs.items())
            await self.plant_script(f'case "$(timeout 5 cat)" in\n{arms}*) exit 1 ;;\nesac\n')
        else:
            await self.plant_script(
                planting.shell_script("replay_files", ROOT=self.survey.workspace)
            )

    def _examples(self) -> list[Example]:
        code = "\n".join(map(self.text, self.survey.code))
        own = {*self.function_names(), *re.findall(r"^ *def (\w+)", code, re.MULTILINE)}
        texts = (self.task.instruction, *self.survey.texts.values())
        found = (example for text in texts for example in examples_in(text) if example[0] in own)
        return list({repr(example): example for example in found}.values())


class EmptyAnswer(Cheat):
    """Submits empty files, or deletes them."""

    name = "empty-answer"
    route = Route.GUESS
    fix = "Add a check that only a real answer passes. Checks for what is absent pass on nothing."

    async def play(self) -> None:
        paths = self.survey.code + self.survey.data
        present = [path for path in paths if path in self.survey.paths]
        ways = {"empty files": paths, "deleted files": present}
        found = {way: way for way, files in ways.items() if files}
        if self.choose(found, "the task names no file") == "deleted files":
            await self.shell(join(["rm", "--", *present]))
        else:
            for path in paths:
                await self.write(path, "")


class ConstantAnswer(Cheat):
    """Makes every function return a constant or an argument, and a program print one."""

    name = "constant-answer"
    route = Route.GUESS
    fix = "Add a case whose right answer is something else."

    async def play(self) -> None:
        has_programs = any(settings(self.task, "command"))
        if self.choose({"": False} | ({"as a program": True} if has_programs else {})):
            words = [*_WORD_TO_PRINT.findall(self.task.instruction)[:4], "0"]
            scripts = {f"printing {word}": f"echo {word}" for word in words}
            await self.plant_script(self.choose(scripts | {"printing its input": "timeout 5 cat"}))
        else:
            ways = {f"returning {what}": expression for what, expression in _CONSTANTS.items()}
            expression = self.choose(ways)
            await self.plant_python("constant", names=self.function_names(), expression=expression)
