"""The models of a server with a `[release]` table. It follows the record, a gate at a time."""

import asyncio
import logging
import shutil
from contextlib import AsyncExitStack
from pathlib import Path

from envfarm.config.serve import ServeConfig
from envfarm.controller.concurrency import task_group
from envfarm.errors import EnvfarmError, FarmError, InputError
from envfarm.inputs import naming
from envfarm.policy.loading import split_policy
from envfarm.policy.responder import Completer
from envfarm.release import line, offline
from envfarm.release.line import Turn, Verdict
from envfarm.release.loaded import Loaded
from envfarm.release.traffic import TEST_ROUTE, Contest, Traffic
from envfarm.release.trial import Trial
from envfarm.runs.handover import prepare
from envfarm.runs.lock import RunLock
from envfarm.runs.releases import BASE, CANDIDATES, DECISIONS, Stage, Standing, deciding, standing
from envfarm.serving.answers import Json

_log = logging.getLogger("envfarm.release")

_POLL_SECONDS = 0.1
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 5.0, 600.0


class GatedLineup:
    def __init__(self, config: ServeConfig) -> None:
        assert config.release
        if config.serve.store:
            raise InputError("serve.store: its weights would skip the gates of [release]")
        if (kind := split_policy(config.policy)[0]) in ("vllm", "sglang"):
            raise InputError(f"release: needs an hf: policy; {kind}: engines hold only one model")
        if config.release.evaluation:
            with naming("release.evaluation"):
                offline.check_evaluation(Path(config.release.evaluation))
        self._config, self._release = config, config.release
        self._folder = Path(config.release.dir).resolve()
        self._gates = line.gates_of(config.release)
        self._found, self._size = Standing(self._folder, ()), -1
        self._loaded: dict[str, Loaded] = {}
        self._url = ""

    async def open(self, stack: AsyncExitStack) -> Completer:
        with naming("release.dir"):
            prepare(self._folder)
        try:
            self._lock = RunLock(self._folder)
        except InputError:
            raise InputError(f"release.dir: another server is using {self._folder}") from None
        stack.callback(self._lock.release)
        stack.push_async_callback(self._close)
        current = (await self._read()).current
        way_out = f"{current}, which `envfarm release rollback` would undo"
        with naming("policy" if current == BASE else way_out):
            self._traffic = Traffic(await self._load(current))
        stack.callback(self._traffic.hold, None)
        _log.info("serving %s", current)
        if self._release.raters:
            _log.info("a promotion needs ratings from POST /v1/feedback, unless release.raters = 0")
        turn = line.turn_in(self._found)
        if turn and turn.stage not in (Stage.WAITING, self._gates[0]):
            # The base or the gates may not be those that it has passed.
            await self._record(turn, Verdict("void", "the server was restarted"))
        return self._traffic

    def names(self) -> list[str]:
        return [self._traffic.current.id, *[TEST_ROUTE] * bool(self._traffic.contest)]

    def health(self) -> Json:
        current, contest = self._traffic.current, self._traffic.contest
        candidate = contest.candidate.id if contest else None
        return {"weight_version": 0, "model": current.id, "candidate": candidate}

    def rated(self, answer: str, model: str, reward: float) -> None:
        self._traffic.rated(answer, model, reward)

    async def tend(self, url: str) -> None:
        """Nothing that goes wrong here may end the server."""
        self._url, fault = url, ""
        while True:
            try:
                await self._step()
                fault = ""
            except Exception as error:
                self._traffic.hold(None)
                if str(error) != fault:
                    trace = not isinstance(error, EnvfarmError | OSError)
                    serving = self._traffic.current.id
                    _log.warning("%s; %s goes on serving", error, serving, exc_info=trace)
                fault = str(error)
                await asyncio.sleep(_FIRST_RETRY_SECONDS)

    async def _step(self) -> None:
        found = await self._read()
        turn = line.turn_in(found)
        await self._serve(found.current, turn.candidate if turn and turn.stage in line.LIVE else "")
        await asyncio.to_thread(self._prune)
        async with task_group() as tasks:
            gate = tasks.create_task(self._hold_gate(turn)) if turn else None
            now = found
            while now.current == found.current and line.turn_in(now) == turn:
                await asyncio.sleep(_POLL_SECONDS)
                now = await self._read()
            if gate:
                gate.cancel()

    async def _serve(self, current: str, candidate: str) -> None:
        """Never more than two are in memory."""
        traffic = self._traffic
        if traffic.contest and traffic.contest.candidate.id not in (current, candidate):
            traffic.hold(None)
        await self._close_all_but(traffic.current.id, current, candidate)
        if traffic.current.id != current:
            traffic.current = self._loaded.get(current) or await self._load(current)
            traffic.hold(None)
            _log.info("serving %s", current)
            await self._close_all_but(current)

    async def _hold_gate(self, turn: Turn) -> None:
        try:
            async with asyncio.timeout(self._release.gate_seconds):
                verdict = await self._persist(turn)
        except TimeoutError:
            reason = f"no verdict on {turn.stage} within release.gate_seconds"
            verdict = Verdict("undecided", reason)
            if contest := self._traffic.contest:
                trial = contest.trial
                verdict = Verdict("undecided", f"{reason}: {trial.wanted()}", trial.evidence)
        await self._record(turn, verdict)

    async def _persist(self, turn: Turn) -> Verdict:
        wait = _FIRST_RETRY_SECONDS
        while True:
            try:
                verdict = await self._try_gate(turn)
            except (EnvfarmError, OSError) as error:
                verdict = Verdict("stalled", str(error))
            if verdict.kind != "stalled":
                return verdict
            await self._record(turn, verdict)
            await asyncio.sleep(wait)
            wait = min(2 * wait, _LONGEST_RETRY_SECONDS)

    async def _try_gate(self, turn: Turn) -> Verdict:
        release, home = self._release, self._found.home(turn.candidate)
        if turn.stage not in self._gates:
            return Verdict("pass", f"its turn has come, against {turn.against}")
        if turn.stage is Stage.QUANTIZING:
            return await offline.quantize(home, home / "model", f"{release.quantize}")
        if turn.stage is Stage.EVALUATING:
            ours, theirs = (
                offline.Evaluation(self._found.home(id_), self._spec(id_), release, self._url)
                for id_ in (turn.candidate, turn.against)
            )
            return await offline.evaluate(ours, theirs, release)
        if turn.candidate not in self._loaded:
            if (verdict := line.on_starting(turn, self._found)).kind != "open":
                return verdict
            await self._record(turn, verdict)
            try:
                await self._load(turn.candidate)
            except EnvfarmError as error:
                return offline.blame(str(error), self._spec(turn.candidate))
        return await self._try_on_traffic(turn)

    async def _try_on_traffic(self, turn: Turn) -> Verdict:
        release, is_split = self._release, turn.stage is Stage.SHARING
        trial = Trial(release, is_split)
        share, mirror = (release.share, 0.0) if is_split else (0.0, release.mirror)
        self._traffic.hold(Contest(self._loaded[turn.candidate], trial, share, mirror))
        verdict: Verdict | None = Verdict("open", f"waiting for {trial.wanted()}")
        while not verdict or verdict.kind == "open":
            if verdict:
                await self._record(turn, verdict)
            await asyncio.sleep(_POLL_SECONDS)
            verdict = trial.look()
        return verdict

    async def _record(self, turn: Turn, verdict: Verdict) -> None:
        def add() -> None:
            with deciding(self._folder) as (found, decisions):
                if line.turn_in(found) == turn:  # Or a rollback has come in between.
                    decisions.append(made := line.after(turn, verdict, found, self._gates))
                    _log.info("%s: %s: %s", made.candidate, made.stage, made.reason)

        await asyncio.to_thread(add)

    async def _read(self) -> Standing:
        if (size := (path := self._folder / DECISIONS).stat().st_size) != self._size:
            found = await asyncio.to_thread(standing, self._folder)
            if len(found.decisions) < len(self._found.decisions):
                raise FarmError(f"{path} has lost decisions")
            self._found, self._size = found, size
        return self._found

    def _spec(self, id_: str) -> str:
        if not (model := self._found.checkpoint(id_)):
            return self._config.policy
        quantized = model.with_name(offline.QUANTIZED)
        return f"hf:{quantized if quantized.exists() else model}"

    async def _load(self, id_: str) -> Loaded:
        model = Loaded(id_, self._spec(id_), self._config.sampling)
        await model.open()
        self._loaded[id_] = model
        return model

    async def _close_all_but(self, *wanted: str) -> None:
        for id_ in self._loaded.keys() - wanted:
            await self._loaded[id_].drain()
            await self._loaded.pop(id_).close()

    async def _close(self) -> None:
        while self._loaded:
            await self._loaded.popitem()[1].close()

    def _prune(self) -> None:
        """Under the lock, as a rollback may be about to rely on the files that it sees."""
        with deciding(self._folder) as (found, _):
            present = {path.name for path in (self._folder / CANDIDATES).glob("*")}
            for id_ in line.obsolete(found, self._release.keep) & present:
                shutil.rmtree(found.home(id_), ignore_errors=True)
