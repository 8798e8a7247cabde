"""Brings one engine to the board's weights, and knows whether it can be trusted to hold them.

Each load gets a label of its own. The engine reports it with every reply, which shows a restart,
and it salts the prefix cache, so that nothing computed by other weights is ever reused.
"""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from envfarm_trainer.remote.board import Board
from envfarm_trainer.remote.canary import Canary, Reading
from envfarm_trainer.remote.dialect import Dialect, Sample
from envfarm_trainer.remote.faults import Lost, Unfit

_OURS = "envfarm-"
_TRAINED = "holds weights that a training run gave it; restart it to evaluate its model"


class Loader:
    def __init__(self, dialect: Dialect, board: Board, canary: Canary) -> None:
        self._dialect = dialect
        self._board = board
        self._canary = canary
        self._is_as_launched = False
        self._is_probed = False
        self.label = _new_label(0)
        self.version: int | None = None
        """What the engine has been shown to hold."""
        self.context_tokens = 0
        self.reading: Reading | None = None

    async def inspect(self) -> None:
        """Of an engine that is new, or back. It changes nothing in it."""
        dialect, board = self._dialect, self._board
        facts, label = await dialect.facts(), await self._read_label()
        if board.model not in (None, facts.model):
            advice = "if they are the same, set sampling.engine.model"
            raise Unfit(dialect.link.say(f"serves {facts.model}, not {board.model}; {advice}"))
        if facts.context_tokens < (needed := board.context_tokens or 0):
            short = f"has a context of {facts.context_tokens} tokens, and this run uses {needed}"
            raise Unfit(dialect.link.say(short))
        self.context_tokens, self._is_probed = facts.context_tokens, False
        self._is_as_launched = not label.startswith(_OURS)
        if not (board.folder or self._is_as_launched):
            raise Unfit(dialect.link.say(_TRAINED))
        if label != self.label:
            self.version = self.reading = None

    async def catch_up(self, drain: Callable[[], Awaitable[None]]) -> None:
        """`drain` ends the requests in flight. The board may have moved on when this returns."""
        version, folder = self._board.version, self._board.folder
        if folder is None:
            await self._probe()
            self.version = version
        elif self.version == version:
            await self._probe()
        else:
            has_served, self.version = self.version is not None, None
            if self._is_as_launched and version == 0 and not has_served:
                await self._check_launch()
            await self._update(version, folder, drain)

    def outdate(self) -> None:
        """The number of the version that it holds now stands for other weights."""
        self.version = None if self.version is None else -1

    async def confirm(self, sample: Sample) -> None:
        """Raises `Lost` if other weights than ours may have sampled it."""
        if self._is_as_launched:
            if any(label.startswith(_OURS) for label in sample.labels):
                raise Lost(self._dialect.link.say(_TRAINED))
        elif sample.token_ids and (sample.labels or {await self._dialect.label()}) != {self.label}:
            cause = "has lost its weights: it was restarted, or another run uses it"
            raise Lost(self._dialect.link.say(cause))

    async def _read_label(self) -> str:
        if self._board.folder is None:
            # An engine that takes no updates has no label to ask for.
            with suppress(Unfit):
                return await self._dialect.label()
            return ""
        return await self._dialect.label()

    async def _check_launch(self) -> None:
        await self._dialect.resume()  # A run that was killed may have left it paused.
        if reading := await self._read(0):
            self._canary.judge_launch(self._dialect, reading)
            self.reading = reading

    async def _update(
        self, version: int, folder: Path, drain: Callable[[], Awaitable[None]]
    ) -> None:
        dialect = self._dialect
        await dialect.pause()
        await drain()
        self.label, self._is_as_launched = _new_label(version), False
        await dialect.load(folder, self.label)
        await dialect.resume()
        if reading := await self._read(version):
            self._canary.judge_update(dialect, reading, self.reading, version)
            self.version, self.reading = version, reading
        else:
            # The trainer has made the next version, which is about to be on the board.
            await self._board.until(lambda: self._board.version != version)

    async def _read(self, version: int) -> Reading | None:
        await self._probe()
        return await self._canary.read(self._dialect, self.label, self.context_tokens, version)

    async def _probe(self) -> None:
        if not self._is_probed:
            await self._canary.check_temperature(self._dialect, self.label, self.context_tokens)
            self._is_probed = True


def _new_label(version: int) -> str:
    return f"{_OURS}{version}-{secrets.token_hex(6)}"
