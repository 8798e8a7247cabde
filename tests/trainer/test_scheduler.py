"""The scheduler against a stand-in cache, whose slots hold the whole prefix that wrote them."""

from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from envfarm_trainer.completion import Completion
from envfarm_trainer.decoding.pages import PAGE_TOKENS, pages_for
from envfarm_trainer.decoding.scheduler import Scheduler, length


class Bench:
    def __init__(self, capacity=1000, prefill_tokens=1000):
        self.scheduler = Scheduler(capacity, prefill_tokens)
        self.prefill_tokens = prefill_tokens
        self.cache = {}
        self.fed = 0

    def step(self, turns):
        chunks = self.scheduler.plan(turns)
        assert chunks[0].turn is turns[0]
        read = [len(chunk.tokens) - chunk.guessed for chunk in chunks]
        assert sum(size for size in read if size > 1) <= self.prefill_tokens
        written = {}
        for chunk in chunks:
            tokens = chunk.turn.context + chunk.turn.token_ids + chunk.turn.guess
            assert chunk.tokens == tokens[chunk.start : chunk.end]
            for position in range(chunk.start, chunk.end):
                assert slot(chunk, position) not in written
                written[slot(chunk, position)] = tokens[: position + 1]
        self.cache |= written
        self.fed += len(written)
        for chunk in chunks:
            tokens = chunk.turn.context + chunk.turn.token_ids + chunk.turn.guess
            assert all(self.cache[slot(chunk, p)] == tokens[: p + 1] for p in range(chunk.end))
            assert max(chunk.pages) < self.scheduler.pages.extent
            if chunk.end - chunk.guessed == length(chunk.turn):
                self.sample(chunk.turn)
        return chunks

    def sample(self, turn):
        right = turn.random.randint(0, len(turn.guess))
        turn.token_ids += [*turn.guess[:right], turn.random.randrange(2)]
        if turn.guess:
            self.scheduler.confirm(turn)
            turn.guess = []

    def finish(self, *turns):
        """Returns how many tokens that took."""
        before = self.fed
        while turns := [each for each in turns if not each.done]:
            self.step(turns)
        return self.fed - before


def slot(chunk, position):
    return chunk.pages[position // PAGE_TOKENS], position % PAGE_TOKENS


def turn(context, rollout=None, tokens=1, **more):
    return Completion(list(context), tokens, Random(rollout), rollout=rollout, **more)


def following(last, heard, tokens=1, cut=0):
    said = (last.context + last.token_ids)[: -cut or None]
    return turn(said + list(heard), last.rollout, tokens, routed=len(said) - 1)


@settings(max_examples=40)
@given(st.integers(0, 24), st.integers(1, 80), st.integers(1, 5), st.integers(0, 2**32))
def test_whatever_happens_every_chunk_sees_its_own_context_within_the_bound(
    capacity, prefill_tokens, batch_size, seed
):
    random, bench = Random(seed), Bench(capacity, prefill_tokens)
    waiting, last, longest = [], {}, 0

    def text(most):  # Mostly zeros, so that contexts often begin alike.
        return [int(random.random() < 0.03) for _ in range(random.randint(1, most))]

    for _ in range(60):
        rollout, event = random.choice([None, *range(5)]), random.random()
        if rollout in [each.rollout for each in waiting]:
            if event < 0.1:
                waiting = [each for each in waiting if each.rollout != rollout]
        elif event < 0.1:
            bench.scheduler.release(rollout)
        else:
            goes_on = rollout in last and length(last[rollout]) < 90 and event < 0.8
            tokens = random.randint(1, 20)
            last[rollout] = (
                following(last[rollout], text(20), tokens, cut=random.choice([0, 0, 3, 20]))
                if goes_on
                else turn(text(50), rollout, tokens)
            )
            waiting.append(last[rollout])
        for each in waiting:
            if random.random() < 0.3:
                each.guess = text(40)
        if waiting:
            longest = max(longest, length(waiting[0]))
            bench.step(waiting[:batch_size])
            waiting = [each for each in waiting if not each.done]
        assert bench.scheduler.pages.extent <= max(capacity, pages_for(longest))

    for rollout in last:
        bench.scheduler.release(rollout)
    # No page has leaked: one context can still have them all.
    room = bench.scheduler.pages.capacity
    bench.finish(turn([2] * max(room * PAGE_TOKENS, 1)))
    assert bench.scheduler.pages.extent == max(room, 1)


def test_a_groups_prompt_is_read_once_however_its_rollouts_arrive():
    bench, prompt = Bench(prefill_tokens=50), range(10 * PAGE_TOKENS + 3)
    assert bench.finish(*(turn(prompt, rollout) for rollout in range(4))) == len(prompt) + 3 * 3
    for rollout in range(4):
        bench.scheduler.release(rollout)
    assert bench.finish(turn([*prompt[: 8 * PAGE_TOKENS], -1], "another task")) == 1
    assert bench.finish(turn(prompt, "late")) == 3


def test_a_turn_reads_only_what_is_new():
    bench, first = Bench(), turn(range(40), "rollout", tokens=5)
    bench.finish(first)
    bench.finish(turn(range(50, 90), "other"))
    assert bench.finish(following(first, range(7))) == 1 + 7


def test_a_turn_joins_those_that_are_decoding_without_stalling_them():
    bench, early, late = Bench(prefill_tokens=10), turn([1], 0, 9), turn(range(2, 30), 1)
    bench.step([early])
    steps = [[len(chunk.tokens) for chunk in bench.step([early, late])] for _ in range(3)]
    assert steps == [[1, 10], [1, 10], [1, 8]]


def test_idle_rollouts_give_way_before_running_turns_and_only_as_far_as_needed():
    bench = Bench(capacity=8)
    idle = turn([1] * 4 * PAGE_TOKENS, "idle", routed=1)
    bench.finish(idle)
    running = [turn([token] * 2 * PAGE_TOKENS, token, tokens=2, routed=1) for token in (2, 3)]
    assert bench.finish(*running) == 2 * (2 * PAGE_TOKENS + 1)
    for each in running:
        bench.scheduler.release(each.rollout)
    assert bench.finish(following(idle, [5])) == 2 * PAGE_TOKENS + 2


def test_a_guess_takes_pages_from_idle_rollouts_but_none_from_a_turn():
    bench = Bench(capacity=4)
    bench.finish(turn([1] * PAGE_TOKENS, "idle", routed=1))
    first = turn([2] * PAGE_TOKENS, "first", routed=1, guess=[0] * 40)
    chunks = bench.step([first, turn([3] * 2 * PAGE_TOKENS, "later", routed=1)])
    assert [(chunk.guessed, chunk.last) for chunk in chunks] == [(PAGE_TOKENS, True), (0, True)]


def test_restarts_keep_the_system_prompt_and_take_no_more_pages():
    bench, system, extents = Bench(), [0] * 2 * PAGE_TOKENS, []
    for number in range(1, 40):
        opening = turn(system + [number] * 20, "rollout")
        assert bench.finish(opening) == (20 if number > 1 else len(opening.context))
        bench.finish(following(opening, [number] * 30))
        extents.append(bench.scheduler.pages.extent)
    assert extents[-1] == extents[1]


def test_rollouts_that_have_ended_take_no_more_pages():
    bench, extents = Bench(), []
    for rollout in range(40):
        bench.finish(turn([rollout] * 40, rollout))
        bench.scheduler.release(rollout)
        extents.append(bench.scheduler.pages.extent)
    assert extents[-1] == extents[10]
