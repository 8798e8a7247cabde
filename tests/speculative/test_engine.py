"""Guesses change the number of passes, and nothing that is sampled."""

from collections import Counter
from dataclasses import replace
from math import log
from random import Random

import pytest
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from deltas.publishing import publish
from envfarm.config import NewModel, Sampling
from envfarm.errors import InputError
from envfarm.policy.learning import Corpus
from envfarm_trainer import models, scratch
from envfarm_trainer.completion import Completion
from envfarm_trainer.decoding import prediction
from envfarm_trainer.decoding.prediction import Prediction
from envfarm_trainer.engine import Engine
from envfarm_trainer.store import Store
from trainer.test_decoding import GROUPED, SHAPES, assert_exact, small_pieces  # noqa: F401
from trainer.tiny import make_model, save_model, tokenizer

pytestmark = pytest.mark.heavy

SOURCES = pytest.mark.parametrize("source", ["text", "model"])


class Pair:
    """A tiny model, and a draft that is the same but for some noise."""

    def __init__(self, folder, family="qwen3_moe", noise=0.002, **shape):
        shape = SHAPES.get(family, GROUPED) | shape
        self.target, self.draft = save_model(folder / "target", family, **shape), folder / "draft"
        model = make_model(family, **shape).requires_grad_(False)
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=noise)
        models.save(model, tokenizer(), self.draft)

    def engine(self, source=None, stops=False, **sampling):
        draft = str(self.draft) if source == "model" else None
        engine = Engine(self.target, Sampling(threads=1, draft=draft, **sampling))
        engine._stops = {tokenizer().eos_token_id} if stops else set()
        return engine


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("pair"))


def group(size=4, prompt_tokens=40, tokens=50, **options):
    shared = Random(0).choices(range(256), k=prompt_tokens)
    return [
        Completion(shared + [n] * n, tokens + n, Random(n), rollout=n, **options)
        for n in range(size)
    ]


def finish(engine, turns):
    """They arrive a step apart. Returns the number of steps."""
    steps = 0
    while not all(turn.done for turn in turns):
        steps += 1
        if going := [turn for turn in turns[:steps] if not turn.done]:
            engine.step(going)
    return steps


def predict(turns, answers):
    """From what each will say, with one token lost and one changed."""
    for turn, answer in zip(turns, answers, strict=True):
        ids = answer.token_ids
        turn.prediction = Prediction([*ids[:21], *ids[22:37], 7, *ids[38:], *range(64)])


def assert_same(turns, plain):
    for turn, twin in zip(turns, plain, strict=True):
        for name in ("token_ids", "versions", "routes", "routed", "stopped"):
            assert getattr(turn, name) == getattr(twin, name), name
        assert turn.logprobs == pytest.approx(twin.logprobs, abs=1e-4)
        assert turn.random.getstate() == twin.random.getstate()  # So its next turn is the same too.


def compare(engine, plain_engine, source, make=group):
    turns, plain = make(), make()
    plain_steps = finish(plain_engine, plain)
    if source == "text":
        predict(turns, plain)
    assert finish(engine, turns) < 0.85 * plain_steps
    assert_same(turns, plain)
    return turns, plain


@SOURCES
@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_a_seed_gives_the_same_tokens_logprobs_and_routes_over_two_turns(tmp_path, family, source):
    pair = Pair(tmp_path, family)
    engines = pair.engine(source), pair.engine()
    first, _ = compare(*engines, source)

    def following():
        return [
            Completion([*t.context, *t.token_ids, 1, 2], 30, Random(9), t.routed, t.rollout)
            for t in first
        ]

    assert_exact(first + compare(*engines, source, following)[0], pair.target)


def test_turns_with_a_text_a_wrong_text_and_neither_share_a_batch(pair):
    for source in (None, "model"):
        turns, plain = group(), group()
        finish(pair.engine(), plain)
        predict(turns[:2], plain[:2])
        turns[2].prediction = Prediction(plain[2].token_ids[:5] + plain[0].token_ids)
        finish(pair.engine(source), turns)
        assert_same(turns, plain)


@SOURCES
def test_shaped_and_constrained_turns_are_the_same(pair, source):
    speller = from_tokenizer(tokenizer())

    def make():
        cold, narrow, listed, guided = group()
        return [
            replace(cold, temperature=0),
            replace(narrow, temperature=0.7, top_p=0.6),
            replace(listed, alternatives=3),
            replace(guided, matcher=LLMatcher(speller, 'start: /[a-f]{45}/ "."')),
        ]

    turns, plain = compare(pair.engine(source, True), pair.engine(None, True), source, make)
    assert turns[3].stopped and tokenizer().decode(turns[3].token_ids[:-1]).endswith(".")
    listed = [[[id_ for id_, _ in row] for row in each[2].likeliest] for each in (turns, plain)]
    assert listed[0] == listed[1] and len(listed[0]) == len(turns[2].token_ids)


@SOURCES
def test_a_turn_ends_within_a_guess_that_is_right_beyond_its_end(pair, source):
    engine, plain_engine = pair.engine(source), pair.engine()
    finish(plain_engine, whole := group(1))
    for end in range(6, 12):
        for is_stop in (False, True):
            engine._stops = plain_engine._stops = {whole[0].token_ids[end]} if is_stop else set()
            turns, plain = (group(1, tokens=50 if is_stop else end) for _ in range(2))
            if source == "text":
                predict(turns, whole)
            finish(engine, turns), finish(plain_engine, plain)
            assert_same(turns, plain)


@SOURCES
def test_a_tight_cache_keeps_its_bound_and_changes_no_token(tmp_path, source):
    pair = Pair(tmp_path, head_dim=256, noise=0.0002)  # 128 tokens to a MiB.
    engine = pair.engine(source, cache_mib=1)
    turns, plain = group(prompt_tokens=65), group(prompt_tokens=65)
    finish(pair.engine(), plain)
    if source == "text":
        predict(turns, plain)
    assert finish(engine, turns) < finish(pair.engine(cache_mib=1), group(prompt_tokens=65))
    assert_same(turns, plain)
    assert all(decoder._scheduler.pages.extent == 8 for decoder in engine._decoders)


@SOURCES
def test_a_swap_within_a_turn_gives_each_token_its_own_version(pair, tmp_path, source):
    newer = make_model(**GROUPED).requires_grad_(False)
    newer.model.layers[0].self_attn.v_proj.weight.mul_(1.01)
    publish(newer, tmp_path, 1)

    def play(engine, turn, at):
        while len(turn.token_ids) < at:
            engine.step([turn])
        at = len(turn.token_ids)
        engine.swap(engine.weights.stage(Store(str(tmp_path)), 1))
        assert finish(engine, [turn]) < 30 or not (turn.prediction or engine._draft)
        return at

    [turn], [plain], unswapped = group(1), group(1), group(1)
    finish(pair.engine(), unswapped)
    if source == "text":
        predict([turn], unswapped)
    at = play(pair.engine(source), turn, 10)
    play(pair.engine(), plain, at)
    assert_same([turn], [plain])
    assert turn.versions == [0] * at + [1] * (50 - at)


def exact_chances(folder, context, temperature, tokens, least):
    """Of every answer that is likelier than `least`, from plain forward passes."""
    model, chances = models.load_model(folder, torch.device("cpu")), {(): 1.0}
    for _ in range(tokens):
        logits = model(torch.tensor([[*context, *said] for said in chances])).logits[:, -1]
        rows = (logits / temperature).softmax(-1).tolist()
        chances = {
            (*said, token): chance * each
            for (said, chance), row in zip(chances.items(), rows, strict=True)
            for token, each in enumerate(row)
            if chance * each > least
        }
    return chances


def draws_again_without_barring_the_guess(verify):
    """The classic mistake: a guess with chance p then comes out with p + (1 - p) p."""

    def wrong(engine, logits, turns):
        guesses = [token for turn in turns for token in [*turn.guess, None]]
        for row, token in zip(logits, guesses, strict=True):
            if token is not None:
                p = min(float((row / engine._temperature).softmax(-1)[token]), 0.999)
                row[token] += engine._temperature * log((2 - p) / (1 - p))
        verify(engine, logits, turns)

    return wrong


@SOURCES
@pytest.mark.parametrize("is_right", [True, False], ids=["ours", "a-wrong-verifier"])
def test_answers_follow_the_exact_distribution(tmp_path, monkeypatch, source, is_right):
    monkeypatch.setattr(prediction, "_LEAST_MATCH", 1)
    if not is_right:
        monkeypatch.setattr(
            Engine, "_verify", draws_again_without_barring_the_guess(Engine._verify)
        )
    pair, samples = Pair(tmp_path, "llama", noise=0.03), 2000
    engine, seen = pair.engine(source, temperature=0.15), Counter()
    chances = exact_chances(pair.target, [5, 6, 7], 0.15, tokens=4, least=10 / samples)
    text = [token for said in sorted(chances, key=chances.get, reverse=True) for token in said]
    for first in range(0, samples, 100):
        turns = [Completion([5, 6, 7], 4, Random(first + n), rollout=n) for n in range(100)]
        for turn in turns if source == "text" else ():
            turn.prediction = Prediction(text)
        while going := [turn for turn in turns if not turn.done]:
            engine.step(going)
        seen.update(
            said if said in chances else None for said in (tuple(t.token_ids) for t in turns)
        )
    chances[None] = 1 - sum(chances.values())
    chi_square = sum((seen[said] - samples * p) ** 2 / (samples * p) for said, p in chances.items())
    chance_of_worse = torch.special.gammaincc(*torch.tensor([len(chances) - 1, chi_square]) / 2)
    assert len(chances) > 10
    assert chance_of_worse > 0.01 if is_right else chance_of_worse < 1e-9


def test_a_draft_that_equals_the_model_is_always_right_even_when_hot(tmp_path):
    engine = Pair(tmp_path, noise=0).engine("model", draft_tokens=6, temperature=2)
    assert finish(engine, group(1, tokens=1 + 7 * 7)) == 1 + 7


@pytest.mark.parametrize("noise", [1, torch.nan])
def test_a_useless_draft_model_is_rarely_run_and_fails_no_turn(tmp_path, noise):
    pair, passes = Pair(tmp_path, noise=noise), []
    engine, turns, plain = pair.engine("model"), group(1, tokens=200), group(1, tokens=200)
    engine._draft.model.register_forward_pre_hook(lambda *_: passes.append(1))
    finish(engine, turns), finish(pair.engine(), plain)
    assert_same(turns, plain)
    assert 0 < len(passes) < 20 < len(turns[0].token_ids) / 5


@pytest.mark.parametrize(
    "shape", [{"vocab_size": 290}, {"vocab_size": 400}, {"max_position_embeddings": 50}]
)
def test_a_draft_may_differ_in_family_padding_and_context(pair, tmp_path, shape):
    target = save_model(tmp_path / "target", "qwen3_moe", vocab_size=350)
    draft, positions = save_model(tmp_path / "draft", "llama", **shape), []
    engine, turns, plain = Engine(target, Sampling(draft=draft)), group(), group()
    engine._draft.model.register_forward_pre_hook(
        lambda _, __, given: positions.append(given["position_ids"].max()), with_kwargs=True
    )
    finish(engine, turns), finish(Engine(target, Sampling()), plain)
    assert_same(turns, plain)
    assert max(positions) < shape.get("max_position_embeddings", 512)


def test_a_drafts_layers_can_be_held_and_a_failure_in_one_spoils_no_later_turn(pair):
    engine, entered = pair.engine("model"), []
    engine.step(turns := group(1))
    engine.before_layer = lambda: entered.append(1)
    engine.step(turns)
    assert len(entered) == 2 * (4 + 1)
    engine.before_layer = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        engine.step(turns)
    engine.before_layer = lambda: None
    compare(engine, pair.engine(), "model")


def test_an_ended_rollout_frees_the_drafts_pages(pair):
    finish(engine := pair.engine("model"), group())
    engine.step([Completion([1], 1, Random(0))], released=range(4))
    assert engine._draft.decoder._scheduler.pages.held == 0


def test_what_cannot_serve_as_a_draft_is_refused(pair, tmp_path, caplog):
    other = scratch.new_tokenizer(NewModel(vocab_size=300), Corpus(["other words " * 9], []))
    models.save(make_model(), other, tmp_path / "other")
    padded = save_model(tmp_path / "padded", "gpt2")
    for target, draft, message in [
        (pair.target, tmp_path / "other", r"^sampling.draft: .*other needs the policy's tokenizer"),
        (pair.target, tmp_path / "absent", r"^sampling.draft: .*absent: no such model folder"),
        (pair.target, padded, r"^model .*padded: sampling.draft needs the paged cache.*'gpt2'"),
        (padded, pair.draft, r"^model .*padded: sampling.draft needs the paged cache.*'gpt2'"),
    ]:
        with pytest.raises(InputError, match=message):
            Engine(target, Sampling(draft=str(draft)))
    assert not caplog.text


def test_a_model_on_padded_batches_passes_over_a_text(tmp_path):
    engine, turns, plain = Pair(tmp_path, "gpt2").engine(), group(2), group(2)
    steps = finish(engine, plain)
    predict(turns, plain)
    assert finish(engine, turns) == steps
    assert_same(turns, plain)
