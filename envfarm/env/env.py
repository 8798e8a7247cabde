"""`Env`: a run's tools, limits and graders, for a trainer that samples for itself."""

import asyncio
import copy
import weakref
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from itertools import count
from typing import Any, Self

from envfarm.env.play import Play, Result, Stage, Step
from envfarm.env.remote import read_call
from envfarm.env.settings import Config, EnvConfig, read_config
from envfarm.errors import FarmError, InputError
from envfarm.grading.panel import Panel
from envfarm.grading.score_cache import ScoreCache
from envfarm.task import Task

Arguments = Mapping[str, Any] | str | None


class Env:
    """Opens episodes of tasks, each in a VM of its own. Use it in `async with`.

    Of a run's config it reads `farm`, `limits`, `harness`, `errors` and `models`.
    """

    def __init__(self, config: Config | None = None) -> None:
        self._stage = Stage(read_config(EnvConfig, {} if config is None else config))
        self._scores = ScoreCache()
        self._numbers = count()
        self._work: set[asyncio.Task[None]] = set()
        self._stack: AsyncExitStack | None = None

    async def __aenter__(self) -> Self:
        if self._stack:
            raise FarmError("the farm is open already")
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._stage.models)
            await stack.enter_async_context(self._stage.farm)
            stack.push_async_callback(self._cancel_the_work)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        stack, self._stack = self._stack, None
        if stack:
            await stack.aclose()

    async def reset(self, task: Task) -> "OpenEpisode":
        """A new episode, beside any others. Raises `FarmError` if its VM cannot be started."""
        self._require_open()
        self._stage.check(task)
        panel = Panel(task, self._stage.config.errors.retries, self._scores)
        play = Play(self._stage, task, panel, f"episode-{next(self._numbers):06}")
        self._own(play.rolling)
        ends: list[asyncio.Future[Any]] = [play.policy.prompt, play.rolling]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            await play.close()
            raise
        if not play.policy.prompt.done():
            raise FarmError(f"cannot start an episode of '{task.name}': {play.error}")
        return OpenEpisode(self, play)

    async def grade_group(self, episodes: Iterable["OpenEpisode"]) -> list[Result]:
        """Like `grade` on each of one task's episodes, but a grader can compare them."""
        plays = self._group(episodes)
        if new := [play for play in plays if not play.grading]:
            if len(new) < len(plays) and new[0].panel.compares_attempts:
                raise InputError("grade_group: some of these were compared in another group")
            self._require_open()
            grading = self._own(asyncio.create_task(Play.grade(new)))
            for play in new:
                play.grading = grading
                # At once, so that no later step can change what is graded.
                play.policy.stop()
        for grading in {play.grading for play in plays if play.grading}:
            # A caller that is cancelled can ask again, and gets the same verdict.
            await asyncio.wait([grading])
            if grading.cancelled():
                raise FarmError("the farm was closed before the episode was graded")
            grading.result()
        return [play.result for play in plays if play.result]

    def _group(self, episodes: Iterable["OpenEpisode"]) -> list[Play]:
        plays: list[Play] = []
        for episode in episodes:
            if not isinstance(episode, OpenEpisode) or episode._env is not self:
                raise InputError("grade_group: takes episodes that this Env's `reset` gave")
            plays.append(episode._play)
        if len(set(plays)) < len(plays):
            raise InputError("grade_group: has the same episode twice")
        if any(play.task != plays[0].task for play in plays):
            raise InputError("grade_group: takes episodes of one task")
        return plays

    def _require_open(self) -> None:
        if not self._stack:
            raise FarmError("the farm is not open; use it in `async with`")

    def _own(self, work: asyncio.Task[None]) -> asyncio.Task[None]:
        self._work.add(work)
        work.add_done_callback(self._work.discard)
        return work

    async def _cancel_the_work(self) -> None:
        for work in self._work:
            if not work.cancelling():
                work.cancel()
        await asyncio.gather(*self._work, return_exceptions=True)


class OpenEpisode:
    """Made by `Env.reset`. Its VM ends with it, or when it is closed or no longer referred to."""

    def __init__(self, env: Env, play: Play) -> None:
        prompt = play.policy.prompt.result()
        self.system = prompt.system
        self.instruction = play.task.instruction
        self.tools: list[dict[str, Any]] = copy.deepcopy(list(prompt.tools))
        self._env, self._play = env, play
        weakref.finalize(self, _abandon, play).atexit = False

    async def step(self, name: str, arguments: Arguments = None) -> Step:
        """Takes one turn. A bad call raises nothing: its output tells the model what was wrong."""
        given = dict(arguments) if isinstance(arguments, Mapping) else arguments
        return await self._play.step(read_call(name, given))

    async def grade(self) -> Result:
        """Ends the episode if it has not ended. It is graded once, however often this is called."""
        if self._play.panel.compares_attempts and not self._play.grading:
            raise InputError(
                f"task '{self._play.task.name}': a grader compares a group's episodes,"
                " so pass them all to `grade_group`"
            )
        [result] = await self._env.grade_group([self])
        return result

    async def close(self) -> None:
        """Gives up an episode that has not ended. It then has no reward."""
        await self._play.close()


def _abandon(play: Play) -> None:
    """In whichever thread dropped the episode, and perhaps after its loop has closed."""

    def end() -> None:
        if not (play.grading or play.rolling.cancelling()):
            play.rolling.cancel()

    with suppress(RuntimeError):
        play.rolling.get_loop().call_soon_threadsafe(end)
