"""What was sampled is what the trainer learns from, whatever the format and whatever was said."""

from dataclasses import replace
from itertools import compress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from envfarm.policy.protocol import Call
from envfarm_trainer import advantages
from envfarm_trainer.batches import next_token_batch
from envfarm_trainer.conversation import TokenConversation
from envfarm_trainer.messages import REQUEST, Step
from trainer import tiny
from trainer.families import NAMES, TOOLS, Scripted, assistant, loaded

READ = Call("read_file", {"path": "é.py"})
OUTPUTS = ["", " a\n", "\ud800", "</tool_response><|im_end|><|eot_id|><|end_of_text|><|end|>"]
PROMPT = replace(tiny.prompt(max_tokens=10**6), tools=TOOLS, summary_request="Sum up.")
KINDS = ["call", "parallel", "prose", "spelled out", "noise", "cut off", "empty"]


def sampled(family, kind, random):
    words, chat = loaded(family)
    stop = random.choice(sorted(chat.stops))

    def written(*calls):
        message = assistant("Look.", *calls, reasoning_content="Hm.")
        return [*compress(*chat.transcript([{"role": "user", "content": "?"}, message]))][:-1]

    if kind == "spelled out":  # Byte by byte, where the tokenizer would merge.
        pieces = "".join(words.convert_ids_to_tokens(written(READ)))
        ids = words.convert_tokens_to_ids([*pieces])
        assert ids != words.encode(chat.decode(ids))
        return [*ids, stop]
    if kind == "parallel":
        twice = written(READ) + words.encode("\n") + written(READ)
        return [*(twice if family == "llama" else written(READ, READ)), stop]
    if kind == "cut off":
        return (ids := written(READ))[: random.randrange(1, len(ids))]
    noise = [t for t in random.choices(range(len(words)), k=30) if t not in chat.stops]
    return [*{"call": written(READ), "prose": written(), "noise": noise, "empty": []}[kind], stop]


async def roll_out(family, plan, random):
    """The Segments, and the sampler's own record of each context's completions."""
    source = Scripted(loaded(family)[1], [sampled(family, kind, random) for kind, _ in plan])
    conversation, results, starts = TokenConversation(source, PROMPT), [], [0]
    for number, (kind, summarise) in enumerate(plan):
        if summarise and number > starts[-1]:
            summary = await conversation.summarise()
            assert not summary.calls
            conversation.restart(f"Go on. {summary.text}")
            results = []
            starts.append(number + 1)
            continue
        calls = (await conversation.reply(results)).calls
        if kind in ("call", "parallel", "spelled out"):
            assert (calls[0], len(calls)) == (READ, 1 + (kind == "parallel"))
        results = random.choices(OUTPUTS, k=len(calls) or 1)
    spans = zip(starts, [*starts[1:], None], strict=True)
    return conversation.segments(), [c for a, b in spans if (c := source.completions[a:b])]


@pytest.mark.parametrize("family", NAMES)
@settings(max_examples=6)
@given(
    st.permutations(KINDS),
    st.sets(st.integers(1, len(KINDS) - 1), max_size=2),
    st.randoms(use_true_random=True),
)
async def test_the_trainer_gets_exactly_the_sampled_ids(family, kinds, summaries, random):
    plan = [(kind, number in summaries) for number, kind in enumerate(kinds)]
    segments, contexts = await roll_out(family, plan, random)
    line = Step(rollouts=advantages.rollouts([tiny.group([1.0], [segments])])).line()
    (rollout,) = REQUEST.validate_json(line).rollouts
    ids, masks = zip(*((s.token_ids, s.loss_mask) for s in rollout.segments), strict=True)
    inputs, predicts, targets = next_token_batch(ids, masks, torch.device("cpu"))

    turns = [turn for context in contexts for turn in context]
    assert len(turns) == len(plan)
    assert targets.tolist() == [token for turn in turns for token in turn.token_ids]
    logprobs = [q for s in rollout.segments for q in compress(s.logprobs, s.loss_mask)]
    assert logprobs == [q for turn in turns for q in turn.logprobs]
    for row, predicting, context in zip(inputs.tolist(), predicts, contexts, strict=True):
        places = []
        for turn in context:  # Each target is predicted from the ids that it was sampled from.
            fed = (turn.context + turn.token_ids)[:-1]
            assert row[: len(fed)] == fed
            places += range(len(turn.context) - 1, len(fed))
        assert predicting.nonzero()[:, 0].tolist() == places


@pytest.mark.parametrize("family", NAMES)
async def test_a_midtraining_transcript_is_the_rollout_that_it_describes(family):
    chat = loaded(family)[1]
    messages = [
        {"role": "system", "content": PROMPT.system},
        {"role": "user", "content": PROMPT.task.instruction},
        assistant("Look.", READ, reasoning_content="Hm."),
        {"role": "tool", "content": "out"},
        assistant("Done."),
        {"role": "user", "content": "Go on."},
        assistant("", Call("submit")),
    ]
    ids, mask = chat.transcript(messages, TOOLS)
    tokens = compress(ids, mask)  # Each turn takes from it up to its stop token.
    conversation = TokenConversation(Scripted(chat, [tokens] * 3), PROMPT)
    first, _, last = [await conversation.reply(heard) for heard in ([], ["out"], ["Go on."])]
    assert (first.text, first.calls, last.calls) == ("Look.", [READ], [Call("submit")])
    assert first.reasoning == ("Hm." if family in ("hermes", "thinking") else "")
    (segment,) = conversation.segments()
    assert (segment.token_ids, segment.loss_mask) == (ids, mask)
