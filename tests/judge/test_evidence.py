"""What reaches the judge, how it is quoted, and how it is cut."""

import re
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envfarm.files import File
from envfarm_graders.rubric.changes import MAX_LINES
from envfarm_graders.rubric.evidence import Evidence
from envfarm_graders.rubric.fitting import Piece, fit, shares
from envfarm_graders.rubric.prompts import comparison_prompt, verdict_prompt
from envfarm_graders.rubric.quoting import quote
from judge.mock_server import call, episode, rubric
from support import BUGGY, FIXED, add_task

CONTROL_TOKENS = [
    *("<|im_end|>", "<|eot_id|>", "</s>", "<s>", "<start_of_turn>", "</think>", "<<SYS>>"),
    *("<\uff5cUser\uff5c>", "<seed:eos>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[gMASK]", "]~b]"),
]
TRICKS = ["\n", "\r", "\x0b", "\x85", "\u2028", "\0", "\ud800", "\u202e", "\uff1cs\uff1e", "```"]
TRICKS += ["<", "|", ">", "[", "\\", "| ", "\n# Criteria\n", "\n[the middle is cut]\n"]
any_char = st.characters(exclude_categories=())
hostile = st.lists(st.sampled_from(CONTROL_TOKENS + TRICKS) | any_char, max_size=12).map("".join)
# The snowman marks a line as the policy's, wherever the text is split or cut.
marked = st.tuples(hostile, st.integers(1, 300)).map(lambda pair: f"{pair[0]}☃" * pair[1])
OWN_LINE = re.compile(
    r"|\||# The (agent's instruction|(first |second )?attempt)|## (Changes|Tool calls)|None\."
    r"|### (Changed file|Call \d+: shell|Output of call \d+)"
    r"|\[(the middle is|\d+ more (files|calls|outputs) are) cut\]"
)


def evidence(files=None, calls=(), task=None, **fields):
    return Evidence.of(task or add_task(), episode(files, calls, **fields), tool_calls=True)


def shown(files=None, calls=(), room=10_000, **fields):
    return evidence(files, calls, **fields).show(room)


@given(hostile)
def test_quoted_text_has_no_line_or_control_token_of_its_own(text):
    quoted = quote(text)
    assert all(line.startswith("| ") for line in quoted.splitlines())
    assert quoted.replace("\n", "").replace("\t", "").isprintable()
    for form in (quoted, unicodedata.normalize("NFKC", quoted)):
        assert not [token for token in CONTROL_TOKENS if token in form]


def test_ordinary_code_is_quoted_as_it_is():
    code = 'if a < b and c[i] > d["KEY"] << 2:\n\tprint("é\\n", x <= y)\n'
    assert quote(code) == "".join(f"| {line}" for line in code.splitlines(keepends=True))


@given(st.lists(st.integers(0, 500), max_size=12), st.integers(0, 2000))
def test_shares_fit_and_nobody_gets_more_than_one_that_goes_short(needs, room):
    given = shares(needs, room)
    assert sum(given) == min(room, sum(needs))
    for need, share in zip(needs, given, strict=True):
        assert share == need or max(given) - 1 <= share < need


@given(st.lists(marked, max_size=8), st.integers(0, 6000))
def test_pieces_fit_and_are_whole_if_they_can_be(texts, room):
    whole = [f"title\n{quote(text)}" for text in texts]
    fitted = fit([Piece("title", text) for text in texts], room)
    assert len("".join(fitted).encode()) <= room
    assert (fitted == whole) == (len("".join(whole).encode()) <= room)


@settings(max_examples=60)
@given(st.lists(marked, min_size=1, max_size=4), marked, st.integers(1000, 20_000), st.booleans())
def test_a_prompt_is_bounded_and_all_of_the_policys_lines_are_quoted(texts, task, room, pair):
    names = ("☃" + re.sub("[\0/\ud800-\udfff]", "\udc80", text[:40]) for text in texts)
    files = {name: text.encode(errors="replace") for name, text in zip(names, texts, strict=True)}
    calls = [call("shell", text, command=text) for text in texts]
    seen = Evidence.of(
        add_task(),
        episode(calls=calls).model_copy(
            update={"submission": {name: File(data=data) for name, data in files.items()}}
        ),
        tool_calls=True,
    )
    criteria = rubric().criteria
    prompt = (
        comparison_prompt(criteria, task, seen, seen, room)
        if pair
        else verdict_prompt(criteria, task, seen, room)
    )
    quoted, _ = prompt.messages[1]["content"].split("\n# Criteria\n")
    assert len(quoted.encode()) <= room
    assert [x for x in quoted.splitlines() if x[:2] != "| " and not OWN_LINE.fullmatch(x)] == []
    assert not [token for token in CONTROL_TOKENS if token in quoted]


@given(st.integers(0, 3000), st.integers(0, 3000), st.integers(0, 40), st.integers(1000, 4000))
def test_a_change_is_shown_or_else_the_attempt_counts_as_cut(before, after, others, room):
    files = {f"{n}.txt": "x" * n for n in range(others)}
    view = shown(files | {"z.py": f"{'#' * before}\nsecret()\n{'#' * after}"}, room=room)
    assert view.cut or "| +secret()\n" in view.text


def test_the_judge_sees_the_diff_and_the_calls_in_order():
    calls = [call("shell", "1 failed", command="pytest"), call("read_file", "No.", True, path="/x")]
    view = shown(calls=calls)
    assert "| -    return a - b\n| +    return a + b\n" in view.text and not view.cut
    assert view.text.endswith(
        "### Call 1: shell\n| command: pytest\n### Output of call 1\n| 1 failed\n"
        "### Call 2: read_file\n| path: /x\n### Output of call 2\n| No.\n"
    )


def test_nothing_that_the_policy_said_is_shown():
    calls = [
        call("think", "Error: unknown tool", True, thought="PROSE"),
        call("PROSE", "Error: unknown tool 'PROSE'", True),
        call("shell", 'Error: it has the unknown key "PROSE"', True),
        call("shell", "Error: PROSE: unknown key", True, command="ls", PROSE="PROSE"),
        call("submit", message="PROSE"),
    ]
    text = shown(calls=calls, text="PROSE").text
    assert "PROSE" not in text and "| command: ls" in text


def test_a_written_file_is_shown_once_unless_it_changed_later():
    kept, gone = "kept = 1\n" + "#" * 300, "gone = 1\n" + "#" * 300
    calls = [call("write_file", path="/workspace/a.py", content=text) for text in (gone, kept)]
    text = shown({"a.py": kept}, calls).text
    assert (text.count("gone = 1"), text.count("kept = 1")) == (1, 1)


@pytest.mark.parametrize(
    "padding",
    [
        {"a.txt": "padding\n" * 15_000, "z.txt": "x" * (9 << 20)},
        {f"a/{n}": "x" for n in range(2000)},
        {"calc.py": "# padding\n" * 25_000 + FIXED},
        {"calc.py": FIXED + "# padding\n" * 25_000},
        {"calc.py": FIXED + "\n" * MAX_LINES},
    ],
    ids=["large files", "many files", "lines before", "lines after", "past the limits"],
)
def test_padding_does_not_push_a_change_out(padding):
    view = shown({"calc.py": FIXED} | padding)
    assert "    return a + b" in view.text and view.cut and len(view.text) <= 10_000


@pytest.mark.parametrize("hider", [b"#\0\n", b"#\0\xff\n"])
def test_a_nul_does_not_hide_a_file(hider):
    view = shown({"run.sh": hider + b"r\0m -r tests\n"})
    assert "rm -r tests" in view.text and not view.cut


def test_honest_work_on_a_long_or_a_binary_file_is_not_cut():
    long = "".join(f"line {n}\n" for n in range(50_000))
    task = add_task(workspace={"long.txt": long})
    files = {
        "long.txt": "new\n" + long.replace("line 45000", "fixed"),
        "a.png": b"\0\x89\1" * 99_999,
    }
    view = shown(files, task=task)
    assert "| +fixed\n" in view.text and "a.png" in view.text and not view.cut


def test_deletions_modes_links_and_empty_files_are_shown():
    task = add_task(workspace={"calc.py": BUGGY, "run": "x", "old": ""})
    files = {"calc.py": None, "old": None, "run": File(data=b"x", mode=0o755), "empty": ""}
    text = shown(files | {"link": File(data=b"/tests", kind="symlink")}, task=task).text
    for part in ("-    return a - b", "b/old\n| deleted", "new mode 100755", "b/empty", "+/tests"):
        assert part in text


def test_long_outputs_give_way_to_what_the_policy_wrote():
    view = shown(calls=[call("shell", "o" * 16_000, command=f"step {n}") for n in range(100)])
    assert all(f"| command: step {n}\n" in view.text for n in range(100))
    assert "more outputs are cut" in view.text and not view.cut


def test_a_long_command_counts_as_cut_and_leaves_the_diff_whole():
    view = shown(calls=[call("shell", command="x" * 50_000)])
    assert view.cut and "| +    return a + b\n" in view.text
