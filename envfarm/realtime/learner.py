"""Makes updates, one at a time, each from the model that is being served.

An update's checkpoint is saved, then its answers are spent, then it is handed over. Killed before
the second, it never was, and its answers are still there. Killed after, it is handed over later.
"""

import asyncio
import logging
import secrets
from collections.abc import Sequence
from contextlib import AsyncExitStack, closing
from pathlib import Path
from random import Random
from statistics import fmean

from envfarm import plugins
from envfarm.config import Seed, Train
from envfarm.config.realtime import RealtimeConfig
from envfarm.config.release import ReleaseConfig
from envfarm.config.serve import ServeConfig
from envfarm.controller.learner import with_kl_penalty
from envfarm.errors import TrainerError
from envfarm.inputs import naming
from envfarm.policy.learning import Trainer, TrainerSetup
from envfarm.policy.loading import load_servable
from envfarm.realtime.lineage import Lineage
from envfarm.realtime.selection import Selection, select
from envfarm.runs.disk import writing
from envfarm.runs.handover import hand_over, prepare, standing
from envfarm.runs.lock import RunLock
from envfarm.runs.releases import BASE, Decision, Stage, deciding
from envfarm.serving.feedback_log import FeedbackLog, Update

_log = logging.getLogger(__name__)

_POLL_SECONDS = 5.0


class LearnConfig(ServeConfig):
    realtime: RealtimeConfig
    release: ReleaseConfig
    train: Train = Train()
    seed: Seed = 0


async def learn(config: LearnConfig, once: bool = False) -> None:
    """Until it is cancelled. With `once`, it makes an update if it can do so now, and returns."""
    base = load_servable(config.policy, config.sampling).model
    async with AsyncExitStack() as stack:
        log = stack.enter_context(closing(FeedbackLog(config.realtime)))
        with naming("release.dir"):
            prepare(Path(config.release.dir))
        learner = _Learner(config, base, log, once)
        stack.push_async_callback(learner.close)
        if not once:
            await learner.trainer_for(learner.lineage())  # Bad settings show now, and not later.
            _log.info("learning from %s until Ctrl-C", log.path)
        await learner.update()
        while not once:
            await asyncio.gather(
                asyncio.sleep(config.realtime.every_seconds), learner.gate_is_free()
            )
            await learner.update()


class _Learner:
    def __init__(self, config: LearnConfig, base: str, log: FeedbackLog, once: bool) -> None:
        self._config, self._base, self._log, self._once = config, base, log, once
        self._make_trainer = plugins.load("trainers", "trainer", config.train.trainer)
        self._release, self._folder = Path(config.release.dir), log.path.with_name("learner")
        with writing(self._folder):
            self._folder.mkdir(0o700, exist_ok=True)
            self._lock = RunLock(self._folder)
        self._random = Random(config.seed)
        self._trainer: Trainer | None = None
        self._holds: str | None = None
        """The id of the model whose weights the trainer has."""
        self._said = ""

    async def close(self) -> None:
        if self._trainer:
            await self._trainer.close()
        self._lock.release()

    def lineage(self) -> Lineage:
        return Lineage(self._folder, standing(self._release), self._log.updates())

    async def update(self) -> None:
        self._log.sweep()
        if not await self.gate_is_free():
            return
        lineage, settings = self.lineage(), self._config.realtime
        with writing(self._folder):
            lineage.prune()
        if lineage.owed:
            self._hand_over(lineage.owed)
            return
        # A server with no gate calls the base by its name.
        family = lineage.family | {self._base} if BASE in lineage.family else lineage.family
        selection = select(self._log.due(), family, settings, self._random)
        if len(selection.rewards) < settings.min_answers:
            found = ", ".join([f"{len(selection.rewards)} so far", *_left_out(selection)])
            late = f"one counts {settings.feedback_seconds:g} seconds after it ends"
            self._say(f"waiting for {settings.min_answers} answers with a reward", found, late)
            return
        update = await self._train(lineage, selection)
        if update and not (await self.gate_is_free() and self.lineage().current == update.parent):
            _log.warning("the gate has moved on, so this update will be made anew")
            return
        self._log.spend(selection.spent, update)
        if update:
            self._holds = self._hand_over(update)

    async def trainer_for(self, lineage: Lineage) -> Trainer:
        if self._trainer and self._holds == lineage.current:
            return self._trainer
        if self._trainer:
            await self._trainer.close()
        config = self._config
        with writing(self._folder):
            model = str(lineage.root_folder() or self._base)
        setup = TrainerSetup(
            model,
            config.train,
            config.seed,
            str(self._folder),  # Nothing is published.
            config.sampling,
            lineage.checkpoint,
            skips_mismatch=True,
        )
        trainer: Trainer = self._make_trainer(setup)
        self._trainer, self._holds = trainer, lineage.current
        await trainer.open()
        return trainer

    async def _train(self, lineage: Lineage, selection: Selection) -> Update | None:
        """None if the weights stayed as they were."""
        trainer, steps = await self.trainer_for(lineage), []
        for numbers in selection.batches(self._config.realtime.batch_size, self._random):
            steps.append(await self._step(trainer, selection, numbers))
        _log.info("from %s: %s", lineage.current, _describe(selection, steps))
        if skipped := sum(bool(step.get("skipped")) for step in steps):
            cause = "not finite, or over train.max_mismatch_kl; try a lower train.learning_rate"
            _log.warning("%d of %d steps were skipped as %s", skipped, len(steps), cause)
        if all(step.get("skipped") or step.get("grad_norm") == 0 for step in steps):
            _log.warning("no step changed the weights, so there is no candidate")
            return None
        self._holds = None
        update = Update(f"learned-{secrets.token_hex(4)}", lineage.current, lineage.root)
        await trainer.save(self._folder / update.name)
        return update

    async def _step(
        self, trainer: Trainer, selection: Selection, numbers: list[int]
    ) -> dict[str, float]:
        limit = self._config.realtime.max_tokens  # It may have been lowered since they came.
        found = ((number, self._log.segment(number)) for number in numbers)
        segments = {n: each for n, each in found if each and len(each.token_ids) <= limit}
        try:
            group = selection.group(segments)
            group = await with_kl_penalty(trainer, self._config.train.kl_penalty, group)
            return await trainer.step([group])
        except TrainerError as error:
            longest = max((len(each.token_ids) for each in segments.values()), default=0)
            way_out = f"if memory ran out, set realtime.max_tokens below {longest}"
            raise TrainerError(f"{error}; {way_out}, the batch's longest answer") from None

    def _hand_over(self, update: Update) -> str:
        id_ = hand_over(self._release, self._folder / update.name, update.name)
        self._say(f"handed over {id_}")
        return id_

    async def gate_is_free(self) -> bool:
        """Waits for that, but for a single update. A hand-over could displace another's."""
        while not standing(self._release).is_settled:
            if self.lineage().orphans:
                self._withdraw_orphans()
                continue
            self._say("waiting for the gate to decide")
            if self._once:
                return False
            await asyncio.sleep(min(self._config.realtime.every_seconds, _POLL_SECONDS))
        return True

    def _withdraw_orphans(self) -> None:
        """The gates passed what was rolled back, so they would let it return in its child."""
        updates = self._log.updates()
        with deciding(self._release) as (found, decisions):
            for id_, parent in Lineage(self._folder, found, updates).orphans.items():
                reason = f"it was trained from {parent}, which was rolled back"
                decisions.append(Decision(candidate=id_, stage=Stage.ROLLED_BACK, reason=reason))
                self._say(f"withdrew {id_}: {reason}")

    def _say(self, news: str, *details: str) -> None:
        if news != self._said:
            self._said = news
            _log.info("%s", "; ".join([news, *details]))


def _describe(selection: Selection, steps: Sequence[dict[str, float]]) -> str:
    rewards = selection.rewards
    return ", ".join(
        [
            f"{len(rewards)} answers in {len(steps)} steps",
            f"reward {fmean(rewards.values()):.3f}",
            f"mismatch KL up to {max(step.get('mismatch_kl', 0) for step in steps):.1e}",
            *_left_out(selection),
        ]
    )


def _left_out(selection: Selection) -> list[str]:
    return [f"{count} left out as {why}" for why, count in selection.left_out.items()]
