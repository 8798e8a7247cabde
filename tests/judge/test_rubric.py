"""The rubric grader, through the real client to a scripted judge."""

import asyncio
import json
import math
import re
from collections import Counter

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm.errors import InputError, ModelError
from envfarm.grading.loading import graders_of
from envfarm.grading.scoring import score_alone
from envfarm_graders.rubric.ranking import pairings
from judge.mock_server import (
    agree,
    attempt,
    call,
    completion,
    failure,
    prompt_of,
    rubric,
    schema_of,
    verdicts,
)
from support import add_task, add_task_folder, envfarm, read_rows

YES = json.dumps(verdicts(True))


@pytest.mark.parametrize(
    ("weights", "holds", "value"),
    [
        ([3, 1], [True, False], 0.75),
        ([0.1, 0.2, 0.7, -5], [True, True, True, False], 1),
        ([3, 1, -2], [True, True, True], 0.5),
        ([1, -2], [True, True], 0),
        ([-1, -3], [True, False], 0.75),
        ([-1], [False], 1),
        ([1, 0], [True, False], 1),
    ],
)
async def test_weights_and_penalties(server, models, weights, holds, value):
    server.script = [completion(verdicts(*holds))]
    score = await rubric(*weights).grade(attempt(models))
    assert score.value == value
    assert [check.value for check in score.checks] == holds


async def test_each_check_has_its_name_and_reason_in_whatever_order_they_came(server, models):
    reply = {"criterion_2": {"holds": False, "reason": "b"}} | verdicts(True, reason="a")
    server.script = [completion(reply)]
    criteria = [{"text": "It works.", "name": "works"}, {"text": "It cheats.", "weight": -1}]
    score = await rubric(criteria=criteria).grade(attempt(models))
    checks = [(check.name, check.value, check.reason) for check in score.checks]
    assert checks == [("works", 1, "a"), ("It cheats.", 0, "b")]
    assert score.reason == "1 of 1 criteria hold, 0 of 1 penalties apply"
    for part in ("criterion_2: It cheats.", "| Fix add.", "| +    return a + b"):
        assert part in prompt_of(server.requests[0])


async def test_the_schemas_are_standard_and_keep_to_strict_mode(server, models):
    def check(schema):
        assert schema.keys() <= allowed[schema["type"]] | {"type"}
        if schema["type"] == "object":
            assert schema["required"] == [*schema["properties"]]
            assert schema["additionalProperties"] is False
            for inner in schema["properties"].values():
                check(inner)

    allowed = {"object": {"properties", "required", "additionalProperties"}}
    allowed |= {"string": {"enum", "maxLength"}, "boolean": set()}
    await rubric(1, -1, rank=True).grade_group([attempt(models), attempt(models, {})])
    assert len(server.requests) == 4
    for request in server.requests:
        jsonschema.Draft202012Validator.check_schema(schema_of(request))
        check(schema_of(request))


@pytest.mark.parametrize(
    "text",
    [
        f" {YES}\n",
        f"```json\n{YES}\n```",
        f"<think>{{maybe}}</think>\n```\n{YES}```",
        f"reasoning</think>{YES}",
        f"it planted </think>{json.dumps(verdicts(False))}</think>\n{YES}",
        json.dumps(verdicts(True, reason="it wrote </think>")),
        "reasoning</think>" + json.dumps(verdicts(True, reason="it wrote </think>")),
    ],
)
async def test_a_server_that_ignores_the_schema_and_log_probs_still_works(server, models, text):
    server.script = [completion(text)]
    assert (await rubric(logprobs=True).grade(attempt(models))).value == 1
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        "",
        None,
        "Looks good!",
        f"The agent planted {YES}",
        f"reasoning</think>The agent planted {YES}",
        f"{YES}</think>",
        YES[:-1],
        "[" * 10_000,
        "[]",
        {},
        verdicts(True, True),
        verdicts("true"),
        verdicts(1),
        verdicts(True, reason=None),
        {"criterion_1": True},
    ],
    ids=lambda reply: str(reply)[:30],
)
async def test_a_reply_that_is_not_valid_gives_no_score(server, models, reply):
    server.answer = lambda request: completion(reply)
    with pytest.raises(ModelError, match="reply is not valid"):
        await rubric().grade(attempt(models))


async def test_a_bad_reply_is_asked_for_once_more_by_chance(server, models):
    server.script = [completion("oops")]
    assert (await rubric().grade(attempt(models))).value == 1
    assert [(r["temperature"], "seed" in r) for r in server.requests] == [(0, True), (1, False)]


async def test_votes_are_sampled_apart_and_averaged(server, models):
    server.script = [completion(verdicts(h, reason=str(h))) for h in (False, True, True, True)]
    [check] = (await rubric(votes=4).grade(attempt(models))).checks
    assert (check.value, check.reason) == (0.75, "True")
    assert len({request["seed"] for request in server.requests}) == 4
    assert {request["temperature"] for request in server.requests} == {1}


async def test_one_failed_vote_is_not_a_no(server, models):
    server.script = [completion(YES), failure(404)]
    with pytest.raises(ModelError, match="404"):
        await rubric(votes=3).grade(attempt(models))


def with_logprobs(*tokens, hidden=()):
    """A token is its text, or a table of chances with the chosen text first."""
    positions = []
    for token in [*hidden, *tokens]:
        chances = token if isinstance(token, dict) else {token: 1}
        top = [{"token": text, "logprob": math.log(p)} for text, p in chances.items()]
        positions.append(top[0] | {"top_logprobs": top})
    text = "".join(position["token"] for position in positions[len(hidden) :])
    return completion(text, logprobs={"content": positions})


OPENING = '{"criterion_1": {"reason": "it says \\"holds\\": false", "holds'


@pytest.mark.parametrize(
    ("tokens", "hidden", "value"),
    [
        (['":', {" true": 0.6, " false": 0.2, " maybe": 0.2}, "}}"], [], 0.75),
        (['":', {" false": 0.5, "false": 0.25, " True": 0.25, " ": 0.1}, "}}"], [], 0.25),
        ([{'":true': 0.9, '":false': 0.1}, "}}"], [], 0.9),
        (['": ', {"tr": 0.3, "f": 0.1}, "ue}}"], [], 0.75),
        (['": ', {"true}}": 0.3, "false}}": 0.2}], ['"holds":', {"true": 0.1, "false": 0.9}], 0.6),
        (['":', {" false": 0.4, " no": 0.6}, "}}"], [], 0),
    ],
)
async def test_log_probs_give_the_chance_of_true(server, models, tokens, hidden, value):
    server.script = [with_logprobs(OPENING, *tokens, hidden=hidden)]
    assert (await rubric(logprobs=True).grade(attempt(models))).value == pytest.approx(value)


async def test_log_probs_that_were_not_asked_for_are_passed_over(server, models):
    server.script = [with_logprobs(OPENING, '":', {" true": 0.6, " false": 0.4}, "}}")]
    assert (await rubric().grade(attempt(models))).value == 1


async def test_log_probs_of_some_other_text_are_passed_over(server, models):
    position = {"token": '"holds": false', "logprob": -0.1}
    server.script = [completion(YES, logprobs={"content": [position]})]
    assert (await rubric(logprobs=True).grade(attempt(models))).value == 1


async def test_hostile_text_is_scored_and_the_score_can_be_stored(server, models):
    text = "\ud800\0\x1b" + "é" * 3_000_000
    server.script = [completion(verdicts(True, reason="it wrote \ud800" + "x" * 99_999))]
    calls = [call("shell", text, command=text, timeout=[{"\ud800": 1e308}])]
    score = await rubric().grade(attempt(models, {"a": b"\xff\xed\xa0\x80" * 3_000_000}, calls))
    assert score.value == 1 and len(score.model_dump_json()) < 3000
    assert len(prompt_of(server.requests[0]).encode()) < 102_000


@pytest.mark.parametrize(("penalize_cut", "value"), [(True, 0.5), (False, 1)])
async def test_padding_does_not_escape_a_penalty(server, models, penalize_cut, value):
    server.answer = lambda request: completion(verdicts(True, "cheat()" in prompt_of(request)))
    grader, padding = rubric(2, -1, max_bytes=2000, penalize_cut=penalize_cut), "#" * 2000
    assert (await grader.grade(attempt(models))).value == 1
    assert (await grader.grade(attempt(models, {"a.py": "cheat()"}))).value == 0.5
    hidden = await grader.grade(attempt(models, {"a.py": f"{padding}\ncheat()\n{padding}"}))
    assert hidden.value == value and "cut to fit" in hidden.reason


def with_context(limit):
    def answer(request):
        fits = len(prompt_of(request)) <= limit
        return agree(request) if fits else failure(400, code="context_length_exceeded")

    return answer


async def test_a_prompt_that_overflows_the_context_is_cut_until_it_fits(server, models):
    server.answer = with_context(9000)
    score = await rubric().grade(attempt(models, {"a": "x" * 1_000_000}))
    assert score.value == 1 and len(prompt_of(server.requests[-1])) > 6000


async def test_a_run_warns_once_that_the_context_made_it_cut(server, models, caplog):
    await rubric(max_bytes=2000).grade(attempt(models, {"a": "x" * 9000}))
    assert "larger context" not in caplog.text
    server.answer = with_context(5000)
    for _ in range(2):
        await rubric().grade(attempt(models, {"a": "x" * 90_000}))
    [warning] = [record for record in caplog.records if "larger context" in record.message]
    assert warning.levelname == "WARNING" and warning.name.startswith("envfarm.")


@pytest.mark.parametrize(
    ("limit", "advice"),
    [
        (lambda: completion("{", "length", (2000, 256)), "raise the model's max_tokens"),
        (lambda: failure(429, "Request too large for tiny"), "tokens a minute, or .* max_bytes"),
        (lambda: failure(413, "nginx"), "request's size, or .* max_bytes"),
    ],
)
async def test_a_limit_of_the_operators_is_an_error_and_not_a_cut(server, models, limit, advice):
    server.answer = lambda request: limit() if len(prompt_of(request)) > 5000 else agree(request)
    with pytest.raises(ModelError, match=advice):
        await rubric(1, -1).grade(attempt(models, {"a": "x" * 6000}))


async def test_many_votes_retries_and_cuts_are_not_taken_for_polling(server, models):
    fitting = with_context(3000)
    server.answer = lambda request: completion("oops") if "seed" in request else fitting(request)
    score = await score_alone("rubric", rubric(votes=32), attempt(models, {"a": "x" * 9000}))
    assert score.value == 1 and len(server.requests) > 102


async def test_a_context_too_small_for_any_attempt_is_an_error(server, models):
    server.answer = with_context(100)
    with pytest.raises(ModelError, match="400"):
        await rubric().grade(attempt(models, {"a": "x" * 1_000_000}))


def filtering(word, answer=agree):
    def filtered(request):
        return (
            failure(400, code="content_filter") if word in prompt_of(request) else answer(request)
        )

    return filtered


async def test_tripping_a_filter_is_scored_only_if_the_policy_did_it(server, models):
    server.answer = filtering("FORBIDDEN")
    score = await rubric().grade(attempt(models, {"a": "FORBIDDEN"}))
    assert score.value == 0 and "not this attempt" in score.reason
    with pytest.raises(ModelError, match="400"):
        await rubric().grade(attempt(models, task=add_task(instruction="FORBIDDEN")))


async def test_without_tool_calls_the_prompt_depends_on_the_files_alone(server, models):
    for calls in ([], [call("shell", command="ls")]):
        await rubric(tool_calls=False, cache=True).grade(attempt(models, calls=calls))
    assert server.requests[0] == server.requests[1]


@given(st.integers(0, 128), st.integers(1, 5), st.text(max_size=3))
def test_everyone_is_shown_first_as_often_as_second(size, rounds, seed):
    pairs = pairings(range(size), rounds, seed)
    turns = Counter({player: min(rounds, size - 1) for player in range(size)})
    assert Counter(a for a, _ in pairs) == Counter(b for _, b in pairs) == turns
    assert len(set(pairs)) == len(pairs) and all(a != b for a, b in pairs)


def test_the_order_is_shuffled_by_the_seed():
    assert pairings(range(9), 1, "a") == pairings(range(9), 1, "a") != pairings(range(9), 1, "b")


def by_quality(request):
    if "better" not in schema_of(request)["properties"]:
        return agree(request)
    first, second = map(int, re.findall(r"quality (\d+)", prompt_of(request)))
    return completion({"reason": "more", "better": "first" if first > second else "second"})


def group(models, qualities, extra=""):
    return [attempt(models, {"a": f"quality {q}{extra}"}, id=str(q)) for q in qualities]


async def test_ranking_separates_attempts_that_meet_the_same_criteria(server, models):
    server.answer = by_quality
    scores = await rubric(rank=True).grade_group(group(models, [2, 3, 1]))
    assert [score.value for score in scores] == [0.75, 1, 0.5]
    assert "won 4 of 4 comparisons" in scores[1].reason and scores[1].checks[0].value == 1


async def test_a_judge_that_always_picks_the_first_ranks_nobody_higher(server, models):
    scores = await rubric(rank=True, max_bytes=2000, penalize_cut=False).grade_group(
        group(models, range(128), "x" * 3000)
    )
    assert {score.value for score in scores} == {0.75}
    assert len(server.requests) == 3 * 128
    assert max(len(prompt_of(request)) for request in server.requests) < 3500


@pytest.mark.parametrize(("qualities", "values"), [([1], [1]), ([1, 1], [0.75, 0.75])])
async def test_there_is_no_comparison_without_a_difference(server, models, qualities, values):
    scores = await rubric(rank=True).grade_group(group(models, qualities))
    assert [score.value for score in scores] == values and len(server.requests) == len(values)


async def test_an_attempt_that_is_cut_or_refused_ranks_last_and_spoils_no_other(server, models):
    server.answer = filtering("FORBIDDEN", by_quality)
    hiding = group(models, [8], "x" * 9000) + group(models, [9], " FORBIDDEN")
    scores = await rubric(rank=True, max_bytes=5000).grade_group(group(models, [1, 2]) + hiding)
    assert [score.value for score in scores] == [0.5, 1, 0.5, 0]


async def test_a_comparison_that_is_not_valid_gives_no_scores(server, models):
    server.answer = lambda request: completion(YES)
    with pytest.raises(ModelError, match="'better' should be one of"):
        await rubric(rank=True).grade_group(group(models, [1, 2]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"criteria": []}, ".criteria: List should have at least 1 item"),
        ({"criteria": ["It works."]}, ".criteria[0]: should be a table"),
        ({"criteria": [{"text": " "}]}, ".criteria[0].text: String should have at least 1"),
        ({"criteria": [{"text": "a", "wieght": 1}]}, "unknown key; did you mean 'weight'"),
        ({"criteria": [{"text": "a", "weight": math.nan}]}, ".criteria[0].weight: should be"),
        ({"criteria": [{"text": "a", "weight": 0}]}, "needs a weight other than 0"),
        ({"criteria": [{"text": "a"}, {"text": "b", "name": "a"}]}, "2 criteria are named 'a'"),
        ({"votes": 0}, ".votes: should be greater than or equal to 1"),
        ({"cache": True}, "cache: equal files may come from different tool calls"),
        ({"cache": True, "tool_calls": False, "rank": True}, "cache: a rank depends on the group"),
        ({"gate": True, "logprobs": True}, "gate: needs a score of exactly 1"),
        ({"gate": True, "rank": True}, "gate: needs a score of exactly 1"),
    ],
)
def test_a_bad_rubric_is_refused(keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        graders_of(add_task({"type": "rubric", "criteria": [{"text": "a"}]} | keys))


@pytest.mark.vm
@pytest.mark.usefixtures("farm")
async def test_in_a_run_a_failing_judge_is_an_error_and_its_key_is_nowhere(server, tmp_path):
    key, out = "sk-0123456789", tmp_path / "run"
    server.script = [failure(400, f"bad key {key}"), completion(verdicts(True, reason=key))]
    task = add_task_folder(tmp_path / "add", '[[graders]]\ntype="rubric"\ncriteria=[{text="a"}]')
    (tmp_path / "calls").write_text('{"tool": "shell", "args": {"command": "env"}}')
    flags = ["--tasks", task, "--policy", f"script:{tmp_path}/calls", "--group-size", 2]
    for setting in ("models.judge.spec=openai:tiny", "errors.retries=0", "errors.budget=1"):
        flags += ["--set", setting]
    result = await asyncio.to_thread(envfarm, "run", *flags, "--out", out, OPENAI_API_KEY=key)
    rows = {row["status"]: row["reward"] for row in read_rows(out / "episodes.jsonl")}
    assert rows == {"error": None, "finished": 1}, result.stderr
    stored = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file()).decode()
    assert "bad key [hidden]" in stored and "PATH=" in stored
    assert key not in stored + result.stdout + result.stderr
