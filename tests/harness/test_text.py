"""The file tools on the guest's own code, with no VM between them."""

import codecs
import json
import re
from contextlib import nullcontext
from types import SimpleNamespace

import jsonschema
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from envfarm.guest import editing, reading, search, text
from envfarm.harness.file_tools import numbered_lines
from envfarm.harness.tool import MAX_OUTPUT_CHARS
from envfarm.harness.toolbox import Toolbox
from envfarm.harness.viewing import view
from envfarm.policy.protocol import Call

OPERATIONS = {"edit": editing.edit, "read_lines": reading.read_lines, "grep": search.find_lines}
SAVED = {
    "utf-8": b"",
    "utf-8 ": codecs.BOM_UTF8,
    "latin-1": b"",
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}
SOURCE = "".join(f"def f{n}(x):\n    return x * {n} + offset_{n}\n\n" for n in range(50))

quick = settings(max_examples=50)
plain = st.text("ab \t\né", max_size=12)
encodings = st.sampled_from(list(SAVED))
# Small blocks put a boundary inside every kind of character, line end and match.
blocks = st.sampled_from([4, 5, 7, 1 << 20])
awkward = [b"a", b"\n", b"\r\n", b"\r", b"\xff", b"\xe2\x82", "é€😀".encode(), b"\0"]
any_bytes = st.lists(st.sampled_from(awkward), max_size=8).map(b"".join)


class Disk:
    """One file, and the tools' calls on it."""

    def __init__(self, folder):
        self.file, self.round_trips = folder / "f", 0
        self.workspace, self.absolute = str(folder), lambda path: str(folder / path)
        self.link = SimpleNamespace(call_as_user=self._serve)

    async def _serve(self, operation, payload=b"", seconds=None, **arguments):
        self.round_trips += 1
        header, data = OPERATIONS[operation](**arguments, **({"data": payload} if payload else {}))
        return json.loads(json.dumps(header)), data

    async def __call__(self, tool, data, block=1 << 20, **args):
        self.file.write_bytes(data)
        with pytest.MonkeyPatch.context() as patch:
            for module in (text, editing):
                patch.setattr(module, "BLOCK_BYTES", block)
            # The alarm is pytest's here.
            for module in (text, search):
                patch.setattr(module, "deadline", nullcontext)
            return (await Toolbox().execute(Call(tool, {"path": "f", **args}), self, 60)).output

    async def edited(self, data, old, new, block=1 << 20):
        assert await self("edit_file", data, block, old=old, new=new) == "Edited f."
        return self.file.read_bytes()

    async def miss(self, data, old, block=1 << 20):
        output = await self("edit_file", data, block, old=old, new="new")
        assert self.file.read_bytes() == data
        return output.removeprefix("Error: f: `old` is not in the file. ")


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    return Disk(tmp_path_factory.mktemp("disk"))


@quick
@given(plain, plain, plain, plain, st.sampled_from(["\n", "\r\n"]), encodings, blocks)
async def test_an_edit_follows_the_files_encoding_and_line_ends(
    disk, before, inner, new, after, line_end, encoding, block
):
    old = f"{inner}<hère>{inner}"
    assume("\n" in before + old + after)

    def saved(middle):
        return SAVED[encoding] + (before + middle + after).replace("\n", line_end).encode(encoding)

    assert await disk.edited(saved(old), old, new, block) == saved(new)


@quick
@given(any_bytes, any_bytes, st.text("xy", max_size=30), blocks)
async def test_an_edit_keeps_all_other_bytes(disk, before, after, new, block):
    edited = await disk.edited(before + b"<here>" + after, "<here>", new, block)
    assert edited == before + new.encode() + after


@quick
@given(any_bytes, any_bytes, st.sampled_from(["utf-16-le", "utf-16-be"]), blocks)
async def test_an_edit_keeps_broken_utf_16(disk, before, after, encoding, block):
    def saved(word):
        lone = "\ud83d".encode(encoding, "surrogatepass")
        return SAVED[encoding] + before * 2 + lone + word.encode(encoding) + after + lone

    assert await disk.edited(saved("<here>"), "<here>", "😀", block) == saved("😀")


@quick
@given(any_bytes, any_bytes, blocks)
async def test_context_that_is_copied_from_read_file_keeps_its_bytes(disk, before, after, block):
    data = b"[" + (before + b"old" + after).replace(b"\0", b"").replace(b"\r", b"x\r\n") + b"]"
    lines = (await disk("read_file", data, block)).split("\n")
    seen = "\n".join(line.partition("\t")[2] for line in lines if "\t" in line)
    edited = await disk.edited(data, seen, seen.replace("old", "fresh"), block)
    assert edited == data.replace(b"old", b"fresh")


@quick
@given(any_bytes, blocks)
async def test_text_between_two_changes_keeps_its_bytes(disk, between, block):
    # Some pairs of bytes in GBK happen to be UTF-8.
    between = "# 这是一个注释".encode("gbk") + re.sub(rb"[\0\r]", b"", between) + b" \xe9 \xc3\xa9"
    lines = (await disk("read_file", data := b"a = 1 " + between + b" b = 1", block)).split("\n")
    seen = "\n".join(line.partition("\t")[2] for line in lines if "\t" in line)
    edited = await disk.edited(data, seen, seen.replace("= 1", "= 22"), block)
    assert edited == data.replace(b"= 1", b"= 22")


async def test_changed_lines_keep_their_own_ends_unless_the_edit_is_about_those(disk):
    assert await disk.edited(b"a\r\nb\nc\r\nd", "a\nb\nc\nd", "1\n2\n3\n4") == b"1\r\n2\n3\r\n4"
    assert await disk.edited(b"a\r\nb\r\n", "a\r\n", "a\n") == b"a\nb\r\n"


async def test_latin_1_is_not_mixed_with_another_encoding(disk):
    output = await disk("edit_file", b"caf\xe9", old="caf", new="→")
    assert output == "Error: f: The file is Latin-1, which has no '→'."
    assert disk.file.read_bytes() == b"caf\xe9"


@quick
@given(st.text("ab\n", max_size=14), st.text("ab\n", min_size=1, max_size=3), blocks)
async def test_every_place_of_an_ambiguous_edit_is_named(disk, content, old, block):
    starts = [found.start() for found in re.finditer(f"(?={old})", content)]
    assume(2 <= len(starts) <= 10)
    lines = ", ".join(str(content.count("\n", 0, start) + 1) for start in starts)
    output = await disk.miss(content.replace("\n", "\r\n").encode(), old, block)
    assert f"occurs more than once, at lines {lines}. " in output


async def test_a_miss_shows_the_nearest_text(disk):
    data, f20 = SOURCE.encode(), "61\tdef f20(x):\n62\t    return x * 20 + offset_20"
    wrong = "def f20(y):\n    return y * 20 + offset_20"
    assert await disk.miss(data, wrong) == f"The nearest text is:\n{f20}"
    assert await disk.miss(SOURCE.encode("utf-16"), wrong) == f"The nearest text is:\n{f20}"
    spaced = await disk.miss(data, "def f20(x):\n\treturn x*20 + offset_20\n")
    assert spaced == f"The nearest text differs only in white space:\n{f20}"
    assert (await disk.miss(data, "ofset_33")).endswith(":\n101\t    return x * 33 + offset_33")
    assert (await disk.miss(data, "import antigravity")).startswith("Nothing in it is close.")
    assert (await disk.miss(b"", "\n")).startswith("Nothing in it is close.")
    assert "binary file" in await disk.miss(b"\0", "a")
    assert "lines 1, 4, 7, 10, 13, 16, 19, 22, 25, 28 and more." in await disk.miss(data, "def")


async def test_a_miss_is_placed_far_into_a_large_file_and_a_long_line(disk):
    data = b"filler\n" * 100_000 + SOURCE.encode()
    output = await disk.miss(data, "def f20(y):\n    return x * 20 + offset_20")
    assert output.startswith("The nearest text is:\n100061\tdef f20(x):\n")
    output = await disk.miss(b"x=1;" * 9000 + b"let total=sum(prices);", "let total=sum(costs);")
    assert output.startswith("The nearest text is:\n1\t[...]") and "sum(prices)" in output


@quick
@given(
    st.lists(st.text("aé", max_size=9), min_size=1, max_size=6),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
    st.tuples(st.integers(1, 6), st.integers(1, 6)),
    encodings,
    blocks,
)
async def test_any_window_of_lines_is_read(disk, lines, line_end, is_ended, part, encoding, block):
    (offset, limit), is_ended = part, is_ended or not lines[-1]
    data = SAVED[encoding] + (line_end.join(lines) + line_end * is_ended).encode(encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "MAX_LINE_CHARS", 5)
        output = await disk("read_file", data, block, offset=offset, limit=limit)
    cut = [x if len(x) <= 5 else f"{x[:5]}[... {len(x) - 5} characters cut]" for x in lines]
    expected = [f"{n}\t{line}" for n, line in enumerate(cut, 1)][offset - 1 :][:limit]
    assert [line for line in output.split("\n") if "\t" in line] == expected
    assert (f"has {len(lines)} lines. Go on" in output) == (offset + limit <= len(lines))
    assert (f"has only {len(lines)} lines" in output) == (offset > len(lines))


@quick
@given(st.lists(st.text("aé", max_size=3), min_size=1, max_size=6), encodings, blocks)
async def test_grep_reads_what_read_file_does(disk, lines, encoding, block):
    data = SAVED[encoding] + "\r\n".join(lines).encode(encoding)
    expected = [f"f:{n}:{line}" for n, line in enumerate(lines, 1) if line.endswith("é")]
    assert await disk("grep", data, block, pattern="é$") == ("\n".join(expected) or "No matches.")


async def test_odd_files_are_described(disk):
    png = b"\x89PNG\r\n\x1a\n" + bytes(92)
    assert await disk("read_file", png) == "Error: f is a binary file of 100 bytes (image/png)."
    assert await disk("grep", png, pattern="PNG") == "f: a binary file of 100 bytes, which matches"
    assert (await disk("read_file", b"caf\xe9")).startswith("1\tcafé\n[Bytes that are not UTF-8")
    assert (await disk("read_file", "é".encode("utf-16"))).startswith("1\té\n[The file is UTF-16.")
    assert await disk("read_file", codecs.BOM_UTF8) == "The file is empty."
    long = b"x" * (3 << 20) + b"needle" + b"y" * 1000 + b"\nneedle"
    found = await disk("grep", long, pattern="needle")
    assert re.fullmatch(r"f:1:\[\.\.\.\]x{100}needley+\[\.\.\.\]\nf:2:needle", found)
    assert "Long lines are cut" in await disk("read_file", long)


async def test_a_file_that_crashes_the_guess_at_its_type_is_still_described(disk):
    skippable_zstd_frames = b"\x50\x2a\x4d\x18\0\0\0\0" * 2000
    output = await disk("read_file", skippable_zstd_frames)
    assert output == "Error: f is a binary file of 16000 bytes."


async def test_no_more_lines_are_taken_than_were_asked_for(disk, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "read_lines", lambda **_: ({}, b"x\n" * (4 << 20)))
    assert (await view(disk, "f", 1, 3)).lines == ["x"] * 3
    assert len((await view(disk, "f", 1, 10**30, room=100)).lines) <= 100


def test_a_file_that_claims_to_be_empty_is_read_to_its_end(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 4)
    with open("/proc/version") as file:
        assert "".join(piece.shown for piece in text.Text(file.fileno(), 0)) == file.read()


def test_the_guests_clock_which_load_moves_does_not_end_an_edit(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "deadline", lambda _: pytest.fail("a deadline was set"))
    (file := tmp_path / "f").write_bytes(b"x" * (2 << 20) + b"old")
    editing.edit(str(file), len("old"), 4 << 20, b"oldnew")
    assert file.read_bytes().endswith(b"xnew")


async def test_an_ordinary_read_or_edit_is_one_round_trip(disk):
    before = disk.round_trips
    assert await disk("read_file", b"a\r\nb\r\n") == "1\ta\n2\tb"
    await disk.edited(b"a", "a", "b")
    assert disk.round_trips == before + 2


def test_reading_shows_a_window_and_how_to_go_on():
    assert numbered_lines(b"a\r\nb\r\n", 1, 10) == "1\ta\n2\tb"
    assert numbered_lines(b"a\nb\nc", 2, 1) == "2\tb\n[The file has 3 lines. Go on with offset=3.]"
    assert len(numbered_lines((b"x" * 9000 + b"\n") * 100, 1, 2000)) < MAX_OUTPUT_CHARS + 200


def test_the_schemas_are_valid_and_are_the_contracts():
    signatures = {}
    for schema in Toolbox().schemas:
        parameters = schema["function"]["parameters"]
        jsonschema.Draft202012Validator.check_schema(parameters)
        required = parameters.get("required", [])
        names = [name + "?" * (name not in required) for name in parameters["properties"]]
        signatures[schema["function"]["name"]] = " ".join(names)
    assert signatures == {
        "read_file": "path offset? limit?",
        "write_file": "path content",
        "edit_file": "path old new",
        "apply": "path sketch",
        "list_dir": "path",
        "glob": "pattern",
        "grep": "pattern path?",
        "shell": "command timeout? background?",
        "poll_job": "job wait?",
        "stop_job": "job",
        "diagnostics": "path?",
        "submit": "message?",
    }
