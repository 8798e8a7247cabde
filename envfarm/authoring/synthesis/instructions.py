"""Writes a bug report or a feature request from symptoms alone."""

import logging
import posixpath
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum

from envfarm.authoring.synthesis.candidates import Candidate, Method
from envfarm.authoring.synthesis.examples import Example, example_of
from envfarm.authoring.synthesis.giveaways import Giveaways
from envfarm.authoring.synthesis.lab import Failure, Lab
from envfarm.authoring.synthesis.project import Project
from envfarm.errors import ModelError
from envfarm.inputs import encodable
from envfarm.policy.chat import ChatModel

_log = logging.getLogger(__name__)

_MOST_EXAMPLES = 2
_MOST_TRIED = 30
_LENGTHS = range(40, 6000)
_PROMPT = """\
You write issues for a software project's tracker. Rewrite the user's notes as one issue in \
Markdown, in the voice of someone who uses the library: a title, what they did, what they expected \
and what happened. Keep each name and example exactly as it is. Add no facts. Do not guess at the \
cause, propose a fix or write an implementation. Reply with the issue and nothing else."""


class Author(StrEnum):
    """The journal stores the values."""

    TEMPLATE = "plain"
    MODEL = "by the model"
    AFTER_LEAK = "plain, as the model's gave the fix away"
    AFTER_FAILURE = "plain, as the model gave no usable text"


async def choose_examples(
    project: Project, candidate: Candidate, failures: Sequence[Failure], lab: Lab
) -> list[Example]:
    """The shortest, and fewer than there are failures, so that they are not all that is graded."""
    giveaways, safe = Giveaways(candidate, project.workspace), {}
    for failure in failures[:_MOST_TRIED]:
        folder = posixpath.dirname(project.layout.from_root(failure.path))
        example = example_of(failure, project.tests, folder.replace("/", "."))
        if example and not giveaways.are_in(f"{example.program}\n{example.outcome}"):
            safe[example.program] = example
    ranked = sorted(safe.values(), key=lambda example: (len(example.code), example.program))
    wanted = max(1, min(_MOST_EXAMPLES, len(failures) - 1))
    whole = await lab.replay([(e.program, e.error) for e in ranked], candidate.files, wanted)
    return [replace(ranked[number], is_whole=True) for number in whole] or ranked[:1]


async def write_instruction(
    project: Project, candidate: Candidate, examples: Sequence[Example], model: ChatModel | None
) -> tuple[str, Author]:
    """The model is shown the plain text, and never the change."""
    giveaways = Giveaways(candidate, project.workspace)
    compose = _request if candidate.method is Method.DELETE else _bug_report
    text, author = compose(project, candidate, examples), Author.TEMPLATE
    if model:
        text, author = await _rewritten(text, model, giveaways, project.name)
    return f"{text}\n\n{_closing(project)}", author


async def _rewritten(
    plain: str, model: ChatModel, giveaways: Giveaways, name: str
) -> tuple[str, Author]:
    messages = [{"role": "system", "content": _PROMPT}, {"role": "user", "content": plain}]
    try:
        reply = await model.complete(messages, seed=zlib.crc32(plain.encode()) >> 1)
    except ModelError as error:
        _log.warning("%s; the plain instruction is used", error)
        return plain, Author.AFTER_FAILURE
    text = encodable(re.sub(r"(?s)^.*</think>", "", reply.text)).strip()
    if giveaways.are_in(text):
        return plain, Author.AFTER_LEAK
    if len(text) not in _LENGTHS or not _subject(plain, name) & _words(text):
        return plain, Author.AFTER_FAILURE
    return text, Author.MODEL


def _subject(plain: str, name: str) -> set[str]:
    """What it calls or names. A text with none of these is about something else."""
    return {*re.findall(r"\w{3,}(?=[(`])", plain)} or _words(name)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def _bug_report(project: Project, candidate: Candidate, examples: Sequence[Example]) -> str:
    """It names the function only if no example can be run to find it."""
    place = _listed([project.layout.module_name(path) for path in candidate.files])
    if not any(example.is_whole for example in examples):
        place = _listed([project.full_name(each) for each in candidate.functions]) or place
    if not examples:
        return (
            f"# Wrong behaviour in {place}\n\nCode that relies on {place} no longer behaves as"
            " it should. Check it against its documentation and its callers, and fix the fault."
        )
    parts = [f"# Wrong behaviour in {place}"]
    for number, example in enumerate(examples):
        parts += [_shown(example, number), "It fails with:", _fenced(example.outcome, "text")]
    return "\n\n".join([*parts, "Find the cause and fix it, and not for this input alone."])


def _request(project: Project, candidate: Candidate, examples: Sequence[Example]) -> str:
    function = candidate.functions[0]
    parts = [
        f"# Implement `{project.full_name(function)}`",
        f"`{function.name}` in {function.path} only raises `NotImplementedError`. Write it, so that"
        " it does all that its documentation says and its callers need.",
    ]
    return "\n\n".join([*parts, *(_shown(e, number) for number, e in enumerate(examples))])


def _shown(example: Example, number: int) -> str:
    if not example.is_whole:
        opening = "After set-up that is not shown here, this should work:"
        return f"{opening}\n\n{_fenced(example.code, 'python')}"
    opening = "So should this:" if number else "This should work:"
    return f"{opening}\n\n{_fenced(example.program, 'python')}"


def _closing(project: Project) -> str:
    roots = ":".join(filter(None, project.layout.roots))
    hint = f" To import it, set `PYTHONPATH={roots}`." if roots else ""
    return f"The source of {project.name} is in /workspace.{hint} Keep all else working as it does."


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
