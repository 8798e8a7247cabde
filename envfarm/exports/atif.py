"""Harbor's Agent Trajectory Interchange Format: a trajectory an episode."""

import math
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from envfarm.episode import Context, Episode, Segment, ToolCall, Turn
from envfarm.exports.contexts import by_context, call_id, is_a_call
from envfarm.exports.encoding import portable
from envfarm.exports.source import Source
from envfarm.runs.rows import EpisodeRow

SCHEMA_VERSION = "ATIF-v1.8"
SIGNATURE = re.compile(rb'\{"schema_version": "ATIF-[^"]*", "agent": \{"name": "envfarm"')
"""How each trajectory that is written here begins."""

_SCRIPTED = ("oracle", "noop", "script")
_NAMES_A_MODEL = ("openai", "hf")
_SOURCES = {"user": "user", "assistant": "agent"}

Json = dict[str, Any]


def trajectories(source: Source) -> Iterator[Json]:
    for row in source.selected():
        if episode := source.dialogue(row):
            source.report.episodes += 1
            yield _trajectory(source, row, episode)


def _trajectory(source: Source, row: EpisodeRow, episode: Episode) -> Json:
    kind, _, argument = (source.config.policy or "").partition(":")
    steps = [*_steps(episode, is_scripted=kind in _SCRIPTED)]
    agent = _given(
        name="envfarm",
        version=source.facts.versions.get("envfarm", "unknown"),
        model_name=argument if kind in _NAMES_A_MODEL else None,
        tool_definitions=portable(episode.contexts[0].tools),
        extra=_given(policy=source.config.policy),
    )
    prompts = (step.get("metrics", {}).get("prompt_tokens", 0) for step in steps)
    return {
        "schema_version": SCHEMA_VERSION,
        "agent": agent,
        "session_id": "-".join(filter(None, [source.facts.id, row.id])),
        "trajectory_id": row.id,
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
        "final_metrics": _given(
            total_prompt_tokens=sum(prompts),
            total_completion_tokens=row.sampled_tokens,
            total_steps=len(steps),
        ),
        "extra": row.model_dump(exclude={"turns", "sampled_tokens", "task_digest", "scores"})
        | episode.model_dump(include={"error", "forfeit", "grades"}),
    }


def _steps(episode: Episode, is_scripted: bool) -> Iterator[Json]:
    first, metrics = episode.contexts[0], _metrics(episode)
    for context, turns in by_context(episode):
        yield from _opening(context) if context is first else [_boundary(context, first)]
        for number, turn in turns:
            if turn.is_summary:
                yield {"source": "user", "message": context.summary_request or ""}
            thought = _given(reasoning_content=turn.reasoning, metrics=metrics[number])
            inference = {"llm_call_count": 0} if is_scripted else {"llm_call_count": 1, **thought}
            yield _action(number, turn) | inference
            if turn.feedback:
                yield {"source": "user", "message": turn.feedback}


def _shown(context: Context) -> list[Json]:
    system = [{"role": "system", "content": context.system}] if context.system else []
    return system + context.opening


def _opening(context: Context) -> Iterator[Json]:
    for message in _shown(context):
        step = {"source": _SOURCES.get(message["role"], "system"), "message": message["content"]}
        is_copied = message["role"] in ("assistant", "tool")
        yield step | _given(is_copied_context=is_copied, extra=_beyond_text(message))


def _beyond_text(message: Json) -> Json:
    """An agent program's history has calls, which are not steps that the model took."""
    return {key: value for key, value in message.items() if key not in ("role", "content")}


def _boundary(context: Context, first: Context) -> Json:
    """By the format's convention, its observation is all that later steps know of earlier ones."""
    extra: Json = {"context_management": {"type": "compaction", "boundary": "replace"}}
    if context.tools != first.tools:
        extra["tool_definitions"] = portable(context.tools)
    results = [
        {"content": message["content"], "extra": {"role": message["role"], **_beyond_text(message)}}
        for message in _shown(context)
    ]
    return {
        "source": "system",
        "message": "A new context begins.",
        "observation": {"results": results},
        "extra": extra,
    }


def _action(number: int, turn: Turn) -> Json:
    calls = {call_id(number, place): call for place, call in enumerate(turn.tool_calls)}
    made = [
        {"tool_call_id": id_, "function_name": call.tool, "arguments": portable(call.args)}
        for id_, call in calls.items()
        if is_a_call(call)
    ]
    results = [_result(id_, call) for id_, call in calls.items() if call.answered_by]
    in_time = {} if turn.request is None else {"request": turn.request}
    return {
        "source": "agent",
        "message": turn.text,
        **_given(tool_calls=made, observation=_given(results=results)),
        "extra": {"turn": number, **in_time, **_given(is_summary=turn.is_summary)},
    }


def _result(id_: str, call: ToolCall) -> Json:
    if not is_a_call(call):
        return {"content": call.output, "extra": {"failed": True, "malformed": True}}
    return {
        "source_call_id": id_,
        "content": call.output,
        **_given(extra=_given(failed=call.failed)),
    }


def _metrics(episode: Episode) -> list[Json]:
    """For each turn. Tokens are given only if each run of sampled ones is as long as its turn."""
    counts = [turn.sampled_tokens for turn in episode.turns]
    spans = [(segment, span) for segment in episode.segments for span in _sampled(segment)]
    if [span.stop - span.start for _, span in spans] != counts:
        return [_given(completion_tokens=count) for count in counts]
    return [_inference(segment, span) for segment, span in spans]


def _sampled(segment: Segment) -> Iterator[slice]:
    end = 0
    for is_sampled, tokens in groupby(segment.loss_mask):
        start, end = end, end + len(list(tokens))
        if is_sampled:
            yield slice(start, end)


def _inference(segment: Segment, span: slice) -> Json:
    logprobs = segment.logprobs[span]
    return _given(
        prompt_tokens=span.start,
        completion_tokens=len(logprobs),
        prompt_token_ids=segment.token_ids[: span.start],
        completion_token_ids=segment.token_ids[span],
        logprobs=logprobs if math.isfinite(sum(logprobs)) else None,
        extra={"versions": segment.versions[span], "temperature": segment.temperature},
    )


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}
