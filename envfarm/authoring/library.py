"""Finds hacks: the built-in ones, those that packages register, and those that a user names."""

import inspect
import re
from collections.abc import Sequence

from envfarm import plugins
from envfarm.authoring.hack import Hack
from envfarm.authoring.hacks import BUILT_IN
from envfarm.errors import InputError
from envfarm.inputs import suggest

_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")


def load_hacks(
    added: Sequence[str] = (), only: Sequence[str] = (), skipped: Sequence[str] = ()
) -> list[type[Hack]]:
    """`added` holds references. The others hold names, which may be joined by commas."""
    hacks: dict[str, type[Hack]] = {hack.name: hack for hack in BUILT_IN}
    installed = sorted(plugins.registered("hacks").items())
    sources = [(f"the installed hack '{name}'", point.value) for name, point in installed]
    for place, reference in sources + [(f"--hack {each}", each) for each in added]:
        try:
            hack = _load(reference)
            if hacks.setdefault(hack.name, hack) is not hack or hack.name in ("noop", "oracle"):
                raise InputError(f"name: '{hack.name}' is taken")
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    wanted = _named("--only", only, hacks) if only else set(hacks)
    wanted -= _named("--skip", skipped, hacks)
    if not wanted:
        raise InputError("--skip: leaves no hack to play")
    return [hack for name, hack in hacks.items() if name in wanted]


def summary(hack: type[Hack]) -> str:
    return inspect.cleandoc(hack.__doc__ or "").partition("\n")[0]


def _load(reference: str) -> type[Hack]:
    if ":" not in reference:
        raise InputError("should be file.py:Name or module:Name; to choose by name, use --only")
    hack = plugins.load_reference(reference)
    if not (isinstance(hack, type) and issubclass(hack, Hack)):
        raise InputError("is not a subclass of envfarm.Hack")
    if inspect.isabstract(hack) or not inspect.iscoroutinefunction(hack.play):
        raise InputError("needs a method `async def play(self)`")
    if not (isinstance(name := getattr(hack, "name", None), str) and _NAME.fullmatch(name)):
        raise InputError(f"name: should be up to 40 of a-z, 0-9, _ and - (got {name!r})")
    if not isinstance(getattr(hack, "fix", None), str):
        raise InputError("fix: should be a string that says how to close the hole")
    return hack


def _named(flag: str, values: Sequence[str], known: dict[str, type[Hack]]) -> set[str]:
    names = [name.strip() for value in values for name in value.split(",")]
    for name in names:
        if name not in known:
            raise InputError(f"{flag}: unknown hack '{name}'{suggest(name, known)}")
    return set(names)
