"""One try at an episode: a fresh VM, the agent loop, and what it leaves for the graders."""

import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from envfarm.config import Limits
from envfarm.episode import Episode, Status, Stop
from envfarm.errors import FarmError, GuestError, HarnessError, ModelError, PolicyError
from envfarm.farm.carry import carry_of, fork_live, save_disk
from envfarm.farm.farm import Farm
from envfarm.farm.originals import starts_as_given, with_originals
from envfarm.farm.snapshot import Snapshot
from envfarm.farm.trees import collect_changes, watch_workspace
from envfarm.farm.vm import VM
from envfarm.harness.hosting import HostedAgent
from envfarm.harness.loop import AgentLoop, Asking, blaming_the_engine
from envfarm.harness.setup import Harness
from envfarm.harness.summary import SUMMARY_REQUEST
from envfarm.policy.protocol import Policy, Prompt
from envfarm.policy.threads import AgentPolicy
from envfarm.policy.visits import DistantPolicy
from envfarm.serving.recording import Recording
from envfarm.task import Task


class Rollout(NamedTuple):
    episode: Episode
    """Ungraded. Its status is `error` if the farm or the engine failed."""
    start: Snapshot | None
    carried: Snapshot | None


async def roll_out(
    farm: Farm,
    policy: Policy,
    limits: Limits,
    task: Task,
    episode_id: str,
    seed: int,
    harness: Harness | None = None,
    asking: Asking = nullcontext,
) -> Rollout:
    harness = harness or Harness()
    snapshot: Snapshot | None = None
    carried: Snapshot | None = None
    loop: AgentLoop | HostedAgent | None = None
    if task.time_limit:
        limits = limits.model_copy(update={"seconds": task.time_limit})
    visit = policy.visit() if isinstance(policy, DistantPolicy) else None
    policy = visit or policy
    started = ready = time.monotonic()
    try:
        snapshot, program = await farm.snapshot(task), harness.agent(task, policy)
        # Graders and originals get the task's snapshot, which has no agent in it.
        image = program and program.image
        async with farm.restore(
            await farm.with_agent(snapshot, image) if image else snapshot
        ) as vm:
            files_found = await watch_workspace(vm)
            ready = time.monotonic()
            if program and isinstance(policy, AgentPolicy):
                recording = Recording(policy, limits, seed, asking)
                loop = HostedAgent(program.command, task.instruction, vm, recording, limits.seconds)
            else:
                loop = replace(_new_loop(policy, harness, limits, task, vm, seed), asking=asking)
            await loop.run()
            if visit:
                await visit.collect()
            outcome, carried = await _outcome(loop, task)
        # Only now that the first VM is gone, so that the two cannot deadlock.
        if (submission := outcome.get("submission")) and not starts_as_given(task, files_found):
            async with farm.restore(replace(snapshot, egress=())) as clean:
                outcome["submission"] = await with_originals(clean, task.workspace, submission)
    # Faults that the policy caused are dealt with inside, so these are from VMs it had not touched.
    except (FarmError, PolicyError, ModelError, HarnessError, GuestError, OSError) as error:
        outcome = {"status": Status.ERROR, "error": str(error)}
    finally:
        if visit:
            visit.leave()
    model = loop.model_seconds if loop else 0.0
    seconds = {
        "restore": ready - started,
        "model": model,
        "tools": time.monotonic() - ready - model,
    }
    episode = Episode(
        id=episode_id,
        task=task.name,
        turns=loop.turns if loop else [],
        contexts=loop.contexts if loop else [],
        agent=loop.exit if isinstance(loop, HostedAgent) else None,
        seconds={stage: round(spent, 3) for stage, spent in seconds.items()},
        **outcome,
    )
    return Rollout(episode, snapshot, carried)


def _new_loop(
    policy: Policy, harness: Harness, limits: Limits, task: Task, vm: VM, seed: int
) -> AgentLoop:
    toolbox = harness.toolbox(task)
    request = harness.config.summary_prompt or SUMMARY_REQUEST
    prompt = Prompt(
        task=task,
        system=harness.system_prompt(task, vm.workspace),
        tools=toolbox.schemas,
        max_tokens=limits.tokens,
        seed=seed,
        workspace=vm.workspace,
        summary_request=request if limits.summaries else None,
        summary_tokens=limits.summary_tokens,
    )
    with blaming_the_engine():
        conversation = policy.converse(prompt)
    loop = AgentLoop(conversation, vm, limits, toolbox, task.instruction)
    return replace(loop, system=prompt.system, summary_request=prompt.summary_request)


async def _outcome(
    loop: AgentLoop | HostedAgent, task: Task
) -> tuple[dict[str, Any], Snapshot | None]:
    stop, carried, carry = loop.stop, None, carry_of(task, loop.vm)
    try:
        # Collecting the changes ends every process.
        if carry == "live":
            carried = await fork_live(loop.vm)
        # Bytecode is in no diff, yet Python would run it in place of a protected file.
        submission = await collect_changes(loop.vm, drop_bytecode=carry == "disk")
        result: dict[str, Any] = {"submission": submission}
        if carry == "disk":
            carried = await save_disk(loop.vm, task)
    except GuestError as error:
        stop, result = Stop.GUEST_LOST, {"forfeit": str(error)}
    except OSError as error:
        result = {"forfeit": f"the workspace cannot be submitted: {error.strerror}"}
    with blaming_the_engine():
        segments = loop.segments()
    return {"status": Status.after(stop), "stop": stop, "segments": segments, **result}, carried
