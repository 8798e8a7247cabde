from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apply.samples import M
from envfarm.harness.apply.merge import merge
from envfarm.harness.apply.refusals import Refusal
from envfarm.harness.apply.verifying import verify

COMMON = ["", "}", "    x = 1", "    x = 2", "    return x", "def f():", "\tg(é)", "if y {", "a  "]
common_lines = st.lists(st.sampled_from(COMMON), max_size=12)
line_ends = st.sampled_from([b"\n", b"\r\n"])
new_lines = st.lists(st.sampled_from(["new()", "    newer(x)", "}"]), max_size=3)


def is_subsequence(few, many):
    rest = iter(many)
    return all(item in rest for item in few)


@settings(max_examples=25)
@given(st.data(), st.sampled_from([b"", b"\xef\xbb\xbf"]), st.booleans())
def test_an_edit_between_rare_lines_is_exact_and_keeps_all_other_bytes(data, bom, is_ended):
    before, after, sketch = bom, bom, M

    def left_out():
        odd = st.sampled_from([*(line.encode() for line in COMMON), b"\xff\xfe", b"a\rb", b"\x0c"])
        return b"".join(map(b"".join, data.draw(st.lists(st.tuples(odd, line_ends), max_size=5))))

    for n in range(data.draw(st.integers(1, 3))):
        kept, end = left_out(), data.draw(line_ends)
        old, new = data.draw(common_lines)[:3], [f"changed({n})", *data.draw(new_lines)]
        head, tail = [f"above({n}, 1)", f"above({n}, 2)"], [f"below({n}, 1)", f"below({n}, 2)"]
        before += kept + b"".join(line.encode() + end for line in head + old + tail)
        after += kept + b"".join(line.encode() + end for line in head + new + tail)
        sketch += "".join(f"{line}\n" for line in head + new + tail) + M
    rest = left_out() + b"last" + b"\n" * is_ended
    assert merge("a.txt", before + rest, sketch).data == after + rest


@settings(max_examples=100)
@given(common_lines, st.lists(st.sampled_from([*COMMON, "new()", M[:-1], M[:-1]]), max_size=8))
def test_any_sketch_is_refused_or_changes_only_the_stretches_of_its_hunks(old, sketch):
    with suppress(Refusal):
        result = merge("a.txt", "".join(f"{line}\n" for line in old).encode(), "\n".join(sketch))
        expected, done = [], 0
        for one in result.placements:
            assert done <= one.start <= one.end
            expected += [*old[done : one.start], *one.hunk.lines]
            done = one.end
        got = result.data.decode().split("\n")
        assert [*filter(None, got)] == [*filter(None, expected + old[done:])]
        assert is_subsequence([line for line in sketch if line not in ("", M[:-1])], got)
        assert M[:-1] not in got


@settings(max_examples=40)
@given(st.data())
def test_a_damaged_answer_of_the_model_is_refused(data):
    old = [f"step_{n}(item_{n})" for n in range(12)]
    right = [*old[:5], "a = 1", "b = 2", *old[6:]]
    sketch = M + "".join(f"{line}\n" for line in right[4:8]) + M
    at, damaged = data.draw(st.integers(0, len(right) - 1)), right.copy()
    choices = [[], [right[at]] * 2, ["other()"], [right[at], M[:-1]], [f" {right[at]}"]]
    damaged[at : data.draw(st.sampled_from([at + 1, len(right)]))] = data.draw(
        st.sampled_from(choices)
    )
    file = "\n".join(old).encode()
    assert verify("a.txt", file, sketch, "\n".join(right)).data.decode() == "\n".join(right)
    with pytest.raises(Refusal):
        verify("a.txt", file, sketch, "\n".join(damaged))
