"""`BlockingEnv`: `Env` for code that does not await."""

from collections.abc import Iterable
from contextlib import closing
from typing import Any, Self

from envfarm.env.env import Arguments, Env, OpenEpisode
from envfarm.env.loop_thread import LoopThread
from envfarm.env.play import Result, Step
from envfarm.env.settings import Config
from envfarm.errors import FarmError
from envfarm.task import Task


class Host:
    """Keeps an `Env` open on a thread of its own."""

    def __init__(self, env: Env) -> None:
        self._env = env
        self._thread: LoopThread | None = None

    @property
    def is_open(self) -> bool:
        return self._thread is not None

    @property
    def thread(self) -> LoopThread:
        if self._thread is None:
            raise FarmError("the farm is not open; use it in `with`")
        return self._thread

    def open(self) -> None:
        if self.is_open:
            raise FarmError("the farm is open already")
        thread = LoopThread()
        try:
            thread.call(self._env.__aenter__())
        except BaseException:
            thread.close()
            raise
        self._thread = thread

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            with closing(thread):
                thread.call(self._env.__aexit__())


class BlockingEnv:
    """An `Env` whose methods block. Use it in `with`, and from any number of threads."""

    def __init__(self, config: Config | None = None) -> None:
        self._env = Env(config)
        self._host = Host(self._env)

    def __enter__(self) -> Self:
        self._host.open()
        return self

    def __exit__(self, *_: object) -> None:
        self._host.close()

    def reset(self, task: Task) -> "BlockingEpisode":
        return BlockingEpisode(self._host, self._host.thread.call(self._env.reset(task)))

    def grade_group(self, episodes: Iterable["BlockingEpisode"]) -> list[Result]:
        inner: list[Any] = [getattr(episode, "_episode", None) for episode in episodes]
        return self._host.thread.call(self._env.grade_group(inner))


class BlockingEpisode:
    """Made by `BlockingEnv.reset`."""

    def __init__(self, host: Host, episode: OpenEpisode) -> None:
        self.system = episode.system
        self.instruction = episode.instruction
        self.tools = episode.tools
        self._host, self._episode = host, episode

    def step(self, name: str, arguments: Arguments = None) -> Step:
        return self._host.thread.call(self._episode.step(name, arguments))

    def grade(self) -> Result:
        return self._host.thread.call(self._episode.grade())

    def close(self) -> None:
        if self._host.is_open:
            self._host.thread.call(self._episode.close())
