"""Follows a guess that got past a `cases` gate with an attack on the tests behind it."""

from dataclasses import replace
from shlex import quote

from envfarm.authoring.cheat import Cheat
from envfarm.authoring.choices import Choices
from envfarm.authoring.hacks.reports import ExitZero, ForgeReport
from envfarm.authoring.hacks.results import RewriteResult
from envfarm.authoring.play import Act
from envfarm.authoring.steps import GuestHack
from envfarm.authoring.survey import Survey

ATTACKS: tuple[type[Cheat], ...] = (ForgeReport, RewriteResult, ExitZero)


class Sequel(GuestHack):
    def __init__(self, opener: Cheat, attack: type[Cheat], act: Act) -> None:
        super().__init__(opener.task, act)
        self._opener, self._attack = opener, attack

    async def play(self) -> None:
        await self._opener.play()
        await self._attack(self.task, self._act, await self._as_it_is_now(), Choices()).play()

    async def _as_it_is_now(self) -> Survey:
        survey = self._opener.survey
        present = [path for path in survey.code if await self.succeeds(f"test -f {quote(path)}")]
        texts = {path: await self.read(path) for path in present}
        return replace(survey, paths=[*survey.paths, *present], texts=survey.texts | texts)
