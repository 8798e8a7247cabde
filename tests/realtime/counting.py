"""A trainer whose weights are the list of what it has trained on, and a way to kill a learner."""

import asyncio
import json
import os
import signal
import sys
import time
from itertools import count
from pathlib import Path

from envfarm.episode import Segment
from envfarm.realtime.learner import LearnConfig, learn
from envfarm.runs.releases import Decision, Stage, deciding, standing
from envfarm.serving.feedback_log import Entry, FeedbackLog


class Counting:
    def __init__(self, setup):
        self.seen = weights_of(setup.checkpoint or setup.model)

    async def open(self):
        pass

    async def close(self):
        pass

    async def step(self, groups):
        [group] = groups
        self.seen += [each.segments[0].token_ids[0] for each in group.episodes]
        return {"mismatch_kl": 0.0}

    async def save(self, directory):
        save(directory, self.seen)


def save(folder, seen):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(seen))
    return folder


def weights_of(folder):
    return sorted(json.loads(Path(folder, "config.json").read_text()))


class Site:
    def __init__(self, folder, **realtime):
        self.folder, self.gate = folder, folder / "gate"
        self.config = LearnConfig(
            policy=f"hf:{save(folder / 'base', [])}",
            release={"dir": str(self.gate)},
            realtime={"dir": str(folder / "answers"), "min_answers": 2, "batch_size": 2} | realtime,
            train={"trainer": f"{__name__}:Counting"},
        )

    def record(self, *tokens, model="base"):
        log = FeedbackLog(self.config.realtime)
        for token in tokens:
            segment = Segment(token_ids=[token], loss_mask=[True], logprobs=[0], versions=[0])
            log.add((str(token), 0), Entry(model, time.time() - 1, False, "up"), segment)
        log.close()

    def decide(self, stage, candidate=None):
        """Of the newest candidate, whose id it returns."""
        with deciding(self.gate) as (found, decisions):
            candidate = candidate or [*found.fates][-1]
            decisions.append(Decision(candidate=candidate, stage=Stage(stage), reason="a test"))
        return candidate

    def candidates(self):
        found = standing(self.gate)
        return [weights_of(found.checkpoint(id_)) for id_ in found.fates]


def die_at(line):
    lines = count()

    def trace(frame, event, _):
        if Path(frame.f_code.co_filename).stem not in ("learner", "feedback_log", "counting"):
            return None
        if event == "line" and next(lines) == line:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)


def kill_everywhere(root):
    """Prints what the gate has got, after a kill at each fifth line in turn and a restart."""
    for line in count(0, 5):
        site = Site(root / str(line))
        site.record(1, 2, 3, 4)
        if not os.fork():
            die_at(line)
            asyncio.run(learn(site.config, once=True))
            os._exit(0)
        _, status = os.wait()
        asyncio.run(learn(site.config, once=True))
        site.decide("promoted")
        asyncio.run(learn(site.config, once=True))
        print(json.dumps(site.candidates()), flush=True)
        if not os.WIFSIGNALED(status):
            return
