"""Reads a Dockerfile, and rewrites it in the terms that every version of buildah has.

Each image that it names becomes `base_name(N)`, so buildah pulls nothing. Here-documents become
files in `HEREDOCS`.
"""

import json
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field

from envfarm.farm.images.image import ARCHITECTURE
from envfarm.farm.images.instructions import Fault, Instruction, expanded, split_instructions
from envfarm.inputs import suggest

HEREDOCS = "/dev/envfarm/heredocs"

_FLAGS = {
    "FROM": ("platform",),
    "RUN": ("mount", "network"),
    "COPY": ("from", "chown", "chmod", "link"),
    "ADD": ("chown", "chmod", "link"),
    **dict.fromkeys(("ARG", "ENV", "WORKDIR", "USER", "SHELL"), ()),
}
# These say how to run a container. Under VOLUME, buildah would also drop what later steps write.
_IGNORED = ("CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "STOPSIGNAL", "VOLUME")
_NOTES = ("LABEL", "MAINTAINER")
_PLATFORM = f"linux/{ARCHITECTURE}"
_PREDEFINED = {
    f"{side}{name}": value
    for side in ("BUILD", "TARGET")
    for name, value in {"PLATFORM": _PLATFORM, "OS": "linux", "ARCH": ARCHITECTURE}.items()
}
_GIT_URL = re.compile(r"git@|git://|ssh://|https?://.*\.git(#|$)")


@dataclass
class Dockerfile:
    preamble: list[Instruction] = field(default_factory=list)
    stages: list[list[Instruction]] = field(default_factory=list)
    bases: dict[str, int] = field(default_factory=dict)
    """The images that it names, in the order of `base_name`, each with its line."""
    last_base: int | None = None
    """The one that the result descends from."""
    sources: list[str] = field(default_factory=list)
    """Patterns for all that it reads from its context."""
    heredocs: dict[str, str] = field(default_factory=dict)

    @property
    def content(self) -> object:
        """All that decides the result. Comments and line numbers do not."""
        return [str(step) for part in (self.preamble, *self.stages) for step in part], self.heredocs


def base_name(index: int) -> str:
    return f"localhost/envfarm-base-{index}"


def parse_dockerfile(text: str) -> Dockerfile:
    """Raises `Fault`."""
    reader = _Reader()
    for instruction in split_instructions(text):
        if instruction.keyword not in _IGNORED + _NOTES:
            _check_form(instruction)
            reader.take(instruction)
    if not reader.result.stages:
        raise Fault(1, "there is no FROM")
    return reader.result


def _check_form(step: Instruction) -> None:
    if step.keyword == "ONBUILD":
        raise Fault(step.line, "ONBUILD is not supported")
    if step.keyword not in _FLAGS:
        hint = suggest(step.keyword, map(str.lower, (*_FLAGS, *_IGNORED, *_NOTES)))
        raise Fault(step.line, f"unknown instruction '{step.keyword[:40]}'{hint}")
    for flag, value in step.flags:
        if flag not in _FLAGS[step.keyword]:
            raise Fault(step.line, f"{step.keyword} --{flag} is not supported")
        if flag == "network" and value not in ("default", "host"):
            raise Fault(step.line, f"RUN --network={value} is not supported")
    if not step.text:
        raise Fault(step.line, f"{step.keyword} needs an argument")


class _Reader:
    def __init__(self) -> None:
        self.result = Dockerfile()
        self._arguments = dict(_PREDEFINED)
        self._stages: dict[str, int | None] = {}
        """Each stage so far, by name and by number, and the base that it descends from."""

    def take(self, step: Instruction) -> None:
        if step.keyword == "FROM":
            self.result.stages.append([self._from(step)])
        elif not self.result.stages:
            self._declare(step)
        elif step.keyword == "RUN":
            self.result.stages[-1].append(self._run(step))
        elif step.keyword in ("COPY", "ADD"):
            self.result.stages[-1].append(self._copy(step))
        else:
            self.result.stages[-1].append(step)

    def _declare(self, step: Instruction) -> None:
        if step.keyword != "ARG":
            raise Fault(step.line, f"{step.keyword} comes before the first FROM")
        for name, has_default, default in (word.partition("=") for word in _words(step)):
            if has_default:
                self._arguments[name] = self._expanded(default)
        self.result.preamble.append(step)

    def _from(self, step: Instruction) -> Instruction:
        platform = self._expanded(dict(step.flags).get("platform", _PLATFORM))
        if platform.lower().removeprefix("linux/") not in (ARCHITECTURE, "x86_64"):
            raise Fault(step.line, f"FROM --platform={platform} is not supported; VMs are amd64")
        name, *alias = _words(step)
        if alias and (len(alias) != 2 or alias[0].upper() != "AS"):
            raise Fault(step.line, "should be FROM IMAGE, or FROM IMAGE AS NAME")
        names = [word.lower() for word in alias[1:]]
        image, self.result.last_base = self._image(name, step.line)
        number = str(len(self.result.stages))
        self._stages |= dict.fromkeys([number, *names], self.result.last_base)
        return Instruction(step.line, "FROM", " AS ".join([image, *names]))

    def _image(self, written: str, line: int) -> tuple[str, int | None]:
        """What buildah will know it as, and the base that it is or descends from."""
        name = self._expanded(written)
        if not name:
            raise Fault(line, f"'{written}' is empty; give the ARG a default before the first FROM")
        if name == "scratch" or name.lower() in self._stages:
            return name.lower(), self._stages.get(name.lower())
        self.result.bases.setdefault(name, line)
        index = list(self.result.bases).index(name)
        return base_name(index), index

    def _run(self, step: Instruction) -> Instruction:
        flags = tuple((k, self._mount(v, step.line)) for k, v in step.flags if k == "mount")
        return Instruction(step.line, "RUN", self._script(step) or step.text, flags)

    def _script(self, step: Instruction) -> str | None:
        """A command that stands for one with here-documents."""
        if not step.heredocs:
            return None
        if step.text != step.heredocs[0].marker:
            bodies = "".join(f"{heredoc.body}{heredoc.name}\n" for heredoc in step.heredocs)
            return f". {HEREDOCS}/{self._keep('script', step.text + chr(10) + bodies)}"
        body = step.heredocs[0].body
        return f"{'' if body.startswith('#!') else '. '}{HEREDOCS}/{self._keep('script', body)}"

    def _mount(self, text: str, line: int) -> str:
        options = {key: value for key, _, value in (o.partition("=") for o in text.split(","))}
        kind = options.pop("type", "bind")
        if kind not in ("bind", "cache", "tmpfs"):
            raise Fault(line, f"RUN --mount=type={kind} is not supported")
        if "from" in options:
            options["from"] = self._image(options["from"], line)[0]
        elif kind == "bind":
            self.result.sources.append(options.get("source") or options.get("src") or ".")
        # One build at a time uses a cache.
        options.pop("sharing", None)
        return ",".join([f"type={kind}", *(f"{k}={v}" if v else k for k, v in options.items())])

    def _copy(self, step: Instruction) -> Instruction:
        flags = {flag: value for flag, value in step.flags if flag != "link"}
        if step.heredocs:
            return self._copy_heredocs(step, flags)
        *sources, _ = _words(step)
        if not sources:
            raise Fault(step.line, f"{step.keyword} needs a source and a destination")
        if any(map(_GIT_URL.match, sources)):
            raise Fault(step.line, "ADD of a git repository is not supported; RUN git clone")
        if "from" in flags:
            flags["from"] = self._image(flags["from"], step.line)[0]
        else:
            self.result.sources += [source for source in sources if "://" not in source]
        return step._replace(flags=tuple(flags.items()))

    def _copy_heredocs(self, step: Instruction, flags: dict[str, str]) -> Instruction:
        destination, names = step.text, []
        for heredoc in step.heredocs:
            if not heredoc.is_quoted and re.search(r"[$\\]", heredoc.body):
                cause = f"expanding $ or \\ in a here-document of {step.keyword} is not supported"
                raise Fault(step.line, f"{cause}; write <<'{heredoc.name}' to keep them")
            destination = destination.replace(heredoc.marker, "", 1)
            names.append(self._keep(heredoc.name, heredoc.body))
        if len(words := _words(step._replace(text=destination))) != 1:
            raise Fault(step.line, "a destination, and nothing else, should follow here-documents")
        flags = {"chmod": "644", **flags, "from": "envfarm-heredocs"}
        return Instruction(step.line, "COPY", json.dumps(names + words), tuple(flags.items()))

    def _keep(self, name: str, content: str) -> str:
        path = f"{len(self.result.heredocs)}/{name}"
        self.result.heredocs[path] = content
        return path

    def _expanded(self, text: str) -> str:
        return expanded(text, self._arguments)


def _words(step: Instruction) -> list[str]:
    with suppress(ValueError, RecursionError):
        words = json.loads(step.text)
        if isinstance(words, list) and words and all(isinstance(word, str) for word in words):
            return words
    try:
        return shlex.split(step.text)
    except ValueError as error:
        raise Fault(step.line, str(error).lower()) from None
