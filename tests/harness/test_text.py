"""The parts of the tools that need no VM."""

import jsonschema
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from envfarm.guest.editing import replace_once
from envfarm.harness.file_tools import numbered_lines
from envfarm.harness.tool import MAX_OUTPUT_CHARS
from envfarm.harness.toolbox import SCHEMAS

text = st.text("ab \t\né", max_size=12)


@given(text, text, text, text, st.sampled_from(["\n", "\r\n"]))
def test_an_edit_keeps_line_ends_and_all_other_bytes(before, inner, new, after, line_end):
    old = f"{inner}<here>{inner}"
    assume("\n" in before + old + after)

    def saved(middle):
        return b"\xff" + (before + middle + after).replace("\n", line_end).encode()

    assert replace_once(saved(old), old.encode(), new.encode()) == saved(new)


@pytest.mark.parametrize(
    ("data", "old", "complaint"),
    [
        (b"abc", "x", "not in the file"),
        (b"a a", "a", "more than once"),
        (b"aaa", "aa", "more than once"),
    ],
)
def test_an_edit_that_is_not_exact_is_refused(data, old, complaint):
    with pytest.raises(ValueError, match=complaint):
        replace_once(data, old.encode(), b"new")


def test_reading_shows_a_window_and_how_to_go_on():
    assert numbered_lines(b"a\r\nb\r\n", 1, 10) == "1\ta\n2\tb"
    assert numbered_lines(b"a\nb\nc", 2, 1) == "2\tb\n[The file has 3 lines. Go on with offset=3.]"
    assert len(numbered_lines((b"x" * 9000 + b"\n") * 100, 1, 2000)) < MAX_OUTPUT_CHARS + 100


def test_the_schemas_are_valid_and_are_the_contracts():
    signatures = {}
    for schema in SCHEMAS:
        parameters = schema["function"]["parameters"]
        jsonschema.Draft202012Validator.check_schema(parameters)
        required = parameters.get("required", [])
        names = [name + "?" * (name not in required) for name in parameters["properties"]]
        signatures[schema["function"]["name"]] = " ".join(names)
    assert signatures == {
        "read_file": "path offset? limit?",
        "write_file": "path content",
        "edit_file": "path old new",
        "list_dir": "path",
        "glob": "pattern",
        "grep": "pattern path?",
        "shell": "command timeout? background?",
        "submit": "message?",
    }
