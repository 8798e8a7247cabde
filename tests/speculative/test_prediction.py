"""How many passes an answer takes with a text's guesses, and how many tokens they waste."""

from random import Random

import pytest

from envfarm_trainer.decoding.prediction import Prediction

A, B, C, NEW = ([*range(start, start + 300)] for start in (0, 1000, 55_200, 200_000))
# Rows of a table: each starts with the same 40 tokens.
ROWS = [token for row in range(20) for token in [*range(40), 100 + row, 200 + row]]


def cost(text, answer, most=1000):
    prediction, said, passes, wasted = Prediction(text), 1, 1, 0
    while said < len(answer):
        guess = prediction.guess(answer[:said], limit := min(most, len(answer) - said - 1))
        assert len(guess) <= limit
        right = next((n for n, token in enumerate(guess) if token != answer[said + n]), len(guess))
        said, passes, wasted = said + right + 1, passes + 1, wasted + len(guess) - right
    return passes, wasted


@pytest.mark.parametrize(
    ("answer", "breaks", "new"),
    [
        (A + B + C, 0, 0),
        (NEW[:5] + A + B + C, 0, 5),
        (A + NEW[:20] + B + C, 1, 20),
        (A + C, 1, 0),
        (A + NEW[:1] + B[1:] + C, 1, 1),
        (A + C + B, 2, 0),
        (A + B + B + C, 1, 0),
    ],
    ids=["copy", "preamble", "insertion", "deletion", "replacement", "move", "duplicate"],
)
def test_an_edit_costs_its_new_tokens_and_a_few_passes(answer, breaks, new):
    passes, wasted = cost(A + B + C, answer)
    assert passes <= len(answer) / 64 + new + 5 * (1 + breaks)
    assert wasted <= 64 * breaks


def test_among_repeats_it_goes_on_from_where_it_was():
    edit = 10 * 42 + 5
    passes, wasted = cost(ROWS, ROWS[:edit] + NEW[:2] + ROWS[edit + 1 :])
    assert passes <= len(ROWS) / 64 + 12 and wasted <= 64


def test_a_text_that_matches_only_by_chance_is_soon_left_alone_until_it_fits():
    random = Random(0)
    text, answer = (random.choices(range(8), k=3000) for _ in range(2))
    assert cost(text, answer)[1] <= 100
    assert cost(text, answer + text[1000:2000])[0] <= len(answer) + 40


def test_a_guess_keeps_to_its_limit_and_to_the_text():
    assert cost(A, A, most=4)[0] == pytest.approx(len(A) / 5, abs=3)
    assert cost([], A) == cost(A, B) == (300, 0)
