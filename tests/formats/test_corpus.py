import json

import pytest

from envfarm.errors import InputError
from envfarm.formats.corpus import load_corpus

USER = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "function": {"parameters": {"type": "object"}, "name": "f"}}


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def test_jsonl_with_a_bom_crlf_blank_rows_and_foreign_keys(tmp_path):
    parts = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    rows = [{"text": "é", "id": 7}, {"messages": [parts, calling('{"a": null}')]}]
    path = tmp_path / "data.jsonl"
    path.write_bytes("\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"))
    corpus = load_corpus([str(path)])
    assert corpus.texts == ["é"]
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": None}}}
    assert corpus.transcripts == [
        [USER, {"role": "assistant", "content": "", "tool_calls": [call]}]
    ]


def test_a_folder_gives_its_source_and_jsonl_files_in_order(tmp_path):
    files = {
        "b.py": b"b",
        "a.jsonl": b'{"text": "a"}',
        "lib/c.rs": b"c",
        "empty.py": b"",
        "logo.png": b"\x89PNG",
        ".git/hook.py": b"hidden",
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert load_corpus([str(tmp_path)]).texts == ["a", "b", "c"]


def test_a_python_file_is_code_unless_a_function_is_named(tmp_path):
    path = tmp_path / "rows.py"
    path.write_text("def rows():\n    yield {'text': 'made'}\n")
    assert load_corpus([f"{path}:rows", str(path)]).texts == ["made", path.read_text()]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("{", "not one JSON value"),
        ([], "should be a table"),
        ({"txt": "a"}, "either 'text' or 'messages'"),
        ({"text": "a", "messages": []}, "either 'text' or 'messages'"),
        ({"text": 3}, "text: should be a valid string"),
        ({"text": "a", "tools": [{"description": "a"}]}, "tools[0].function.name"),
        ({"text": "a", "tools": "["}, "tools: "),
        ({"messages": [USER]}, "no assistant message"),
        ({"messages": [calling({})]}, "a user message must come first"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        ({"messages": [USER, {"role": "assistant", "contnet": "a"}]}, "content: required"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "only text parts"),
        ({"messages": [USER, calling("{")]}, "messages[1].tool_calls[0].function.arguments"),
        ({"messages": [USER, calling("[]")]}, "messages[1].tool_calls[0].function.arguments"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_cause(tmp_path, row, cause):
    path = tmp_path / "data.jsonl"
    path.write_text('{"text": "fine"}\n\n' + (row if isinstance(row, str) else json.dumps(row)))
    with pytest.raises(InputError) as raised:
        load_corpus([str(path)])
    assert str(raised.value).startswith(f"{path}:3: ")
    assert cause in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("source", "content", "cause"),
    [
        ("absent.jsonl", None, "no such file"),
        ("empty.jsonl", b"\n", "holds no text"),
        ("latin.py", b"\xe9", "not UTF-8"),
        ("rows.py:rows", b"def other(): pass", "has no 'rows'"),
        ("rows.py:rows", b"def rows(): yield 1 / 0", "ZeroDivisionError"),
        ("rows.py:rows", b"def rows(): return None", "not iterable"),
        ("rows.py:rows", b"def rows(): yield {'text': '\\ud800'}", "row 1: text"),
    ],
)
def test_a_bad_source_is_named(tmp_path, source, content, cause):
    path = tmp_path / source.partition(":")[0]
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=cause) as raised:
        load_corpus([str(tmp_path / source)])
    assert str(path) in str(raised.value)


@pytest.mark.parametrize("stored", [[TOOL], [TOOL["function"]], json.dumps([TOOL])])
def test_a_row_keeps_its_tools_as_written_and_its_reasoning(tmp_path, stored):
    answer = {"role": "assistant", "content": "", "reasoning_content": "Hm."}
    path = tmp_path / "data.jsonl"
    path.write_text(json.dumps({"messages": [USER, answer], "tools": stored}))
    ((first, second),) = load_corpus([str(path)]).transcripts
    assert json.dumps(first["tools"]) == json.dumps([TOOL])
    assert second == answer
