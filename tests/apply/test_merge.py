import pytest

from apply.samples import AMBIGUOUS, LOGGED, SHOP, TAX, TAXED, M, merged
from envfarm.harness.apply.merge import create, merge
from envfarm.harness.apply.refusals import Refusal, Unsure
from envfarm.harness.apply.report import report

SCRIPT = """\
function first(a) {
  return a + 1;
}

function second(b) {
  check(b);
  return b * 2;
}
"""
THIRD = "function third(c) {\n  return [c];\n}\n"
JS = "// ... existing code ...\n"


@pytest.mark.parametrize(
    "marker",
    [
        "# ... existing code ...",
        "        # ... Existing Code ...",
        "\t#...existing code...",
        "// ... rest of the function ...",
        "// ... keep existing code (imports and helpers)",
        "// … other methods …",
        "/* ... */",
        "{/* ... existing markup ... */}",
        " * ...",
        "<!-- ... -->",
        "<!-- rest of the file unchanged -->",
        "-- ...",
        "; ... previous settings ...",
        "# ... (unchanged)",
        "# (unchanged)",
        "# UNCHANGED",
        "# existing code here",
        "# Rest of the code remains the same",
        "# existing code ...",
        "... existing code ...",
        "[...]",
        "...",
        "\n# ...\n",
        "# ...\n# ... existing code ...",
    ],
)
def test_markers_as_models_write_them(marker):
    assert merged(f"{marker}\n{TAX}{marker}\n") == TAXED


@pytest.mark.parametrize(
    "sketch",
    [
        TAX,
        M + TAX,
        TAX + M,
        f"```python\n{M}{TAX}{M}```",
        f"\n~~~\n{TAX}~~~\n\n",
        (M + TAX + M).replace("\n", "\r\n"),
        f"\ufeff{M}{TAX}{M}".rstrip(),
    ],
)
def test_outer_markers_and_wrapping_do_not_matter(sketch):
    assert merged(sketch) == TAXED


@pytest.mark.parametrize(
    ("sketch", "old", "new"),
    [
        (f"{M}import math\nimport os\n\nRATE = 0.2\n{M}", "math\n\n", "math\nimport os\n\n"),
        (f"{M}import math\nimport os\n{M}", "math\n\n", "math\nimport os\n\n"),
        (f"{M}import math\n\n\nclass Cart:\n{M}", "RATE = 0.2\n\n", ""),
        (f"{M}RATE = 0.25\n{M}", "0.2", "0.25"),
        (f'#!/bin/env python\n"""Prices."""\n{M}', '"""P', '#!/bin/env python\n"""P'),
        (f"# Copyright Acme\n\n{M}", '"""P', '# Copyright Acme\n\n"""P'),
        (f'"""All prices."""\n\nimport math\n{M}', "Prices", "All prices"),
        (
            f"{M}\n\ndef free():\n    return 0\n",
            ") / 100\n",
            ") / 100\n\n\ndef free():\n    return 0\n",
        ),
        (f"{M}def rounded(price, to):\n    cents = price * 100\n{M}", "(price)", "(price, to)"),
        (f"{M}    cents = price * 100\n    return round(cents) / 100\n", "math.floor", "round"),
        (
            f"{M}    def total(self):\n        return fsum(self.items)\n{M}",
            SHOP[SHOP.index("        if not") : SHOP.index("\n    def mean")],
            "        return fsum(self.items)\n",
        ),
        (
            f"{M}        return net\n\n    def clear(self):\n        del self.items[:]\n{M}",
            "    def mean",
            "    def clear(self):\n        del self.items[:]\n\n    def mean",
        ),
    ],
)
def test_edits(sketch, old, new):
    assert merged(sketch) == SHOP.replace(old, new, 1)


def test_several_hunks():
    sketch = f"{M}import math\nimport os\n\nRATE = 0.2\n{M}{TAX}{M}"
    assert merged(sketch) == TAXED.replace("math\n\n", "math\nimport os\n\n", 1)


def test_a_heading_settles_where_a_change_goes():
    with pytest.raises(Unsure, match=r"line 2 of the sketch .* both lines 13-14 and lines 19-20"):
        merged(AMBIGUOUS)
    assert merged(f"{M}    def mean(self):\n{AMBIGUOUS}") == LOGGED
    in_total = SHOP.replace("            return 0", "            log()\n            return 0", 1)
    assert merged(f"class Cart:\n{M}    def total(self):\n{AMBIGUOUS}") == in_total


def test_a_closing_brace_of_new_code_is_not_taken_for_context():
    assert merged(f"{JS}\n{THIRD}", SCRIPT, "a.js") == f"{SCRIPT}\n{THIRD}"
    between = SCRIPT.replace("function second", f"{THIRD}\nfunction second")
    try:
        assert merged(f"{JS}  return a + 1;\n}}\n\n{THIRD}{JS}", SCRIPT, "a.js") == between
    except Unsure as doubt:
        assert "fits both" in str(doubt)


@pytest.mark.parametrize(
    ("sketch", "message"),
    [
        (f"{M}print(1)\n{M}", r"starts with 'print\(1\)'.* unchanged lines before"),
        (f"{M}    print(1)\n", "starts with"),
        (f"{M}        net = sum(self.items)\n        log(net)\n{M}", "ends with 'log"),
        (f"{M}def total(self):\n    return 1\n", "Line 12 of the file .* indented differently"),
        ("print('something else')\n", "To replace the whole file, use write_file"),
        (f"{M}{TAX}{M}import math\nimport os\n\nRATE = 0.2\n{M}", "Keep the file's order"),
        (f"{M}{TAX.replace('net * RATE', '(net')}{M}", "would not parse"),
        (f"{M}import math\n\nRATE = 0.2\n{M}", "changes nothing"),
        (f"{M}RATE = 1\n{M}def rounded(price):\n", "seems to end the file"),
        (f"{M}class Cart:\n    # ... I trimmed it\n\n\ndef rounded(price):\n{M}", "may stand for"),
        (f"{M}class Cart:\n    ...\n\n\ndef rounded(price):\n{M}", "may stand for"),
        (f"{M}RATE = 0.2\nclass Cart: ...  # unchanged\ndef rounded(price):\n{M}", "may stand for"),
        (f'# ... the header\n"""Prices."""\n{M}', "may stand for"),
        (M, "has no code"),
        ("", "has no code"),
        (f"{M}RATE = '\0'\n{M}", "NUL"),
        (f"{M}RATE = '\ud800'\n{M}", "not valid Unicode"),
        ("x\n" * 10_001, "over 10000 lines"),
    ],
    ids=lambda value: ascii(value[-30:]),
)
def test_refusals_say_what_to_do(sketch, message):
    with pytest.raises(Refusal, match=message):
        merged(sketch)


def test_a_sketch_with_no_marker_keeps_the_rest_or_is_refused():
    start = '"""Prices."""\n\nimport math\nimport os\n\nRATE = 0.2\n'
    result = merge("shop.py", SHOP.encode(), start)
    assert result.data.decode() == SHOP.replace("math\n\n", "math\nimport os\n\n", 1)
    assert "The lines after the sketch were kept." in report("shop.py", result)
    assert merged(TAXED) == TAXED
    with pytest.raises(Refusal, match=r"no marker, and would make the file \d+ lines shorter"):
        merged(f"{start}\n\n{SHOP[SHOP.index('def rounded') :]}")


def test_a_sketch_that_stops_just_short_of_the_start_may_mean_to_delete_it():
    with pytest.raises(Refusal, match="seems to start the file at 'import math'"):
        merged(f"import math\nimport os\n\nRATE = 0.2\n{M}", SHOP.replace('"""Prices."""', "#!py"))


def test_a_real_ellipsis_is_code():
    stub = "class Priced:\n    def total(self):\n        ...\n\n\n"
    sketch = f"{M}RATE = 0.2\n\n\n{stub}class Cart:\n{M}"
    assert merged(sketch) == SHOP.replace("class Cart", f"{stub}class Cart")
    assert merged("def f():\n    ...\nx = 1\n", "def f():\n    pass\nx = 1\n").count("...") == 1


def test_a_line_like_a_marker_that_the_file_has_is_text():
    text = "start()\n# ...\nwork(1)\nstop()\nexit()\n"
    edited = text.replace("(1)", "(2)")
    assert merged("start()\n# ...\nwork(2)\nstop()\n", text) == edited
    assert merged("# ...\nstop()\nlog()\nexit()\n", text) == text.replace("exit", "log()\nexit")
    with pytest.raises(Refusal, match="may stand for"):
        merged(f"{M}start()\n# ...\nexit()\n", text)


@pytest.mark.parametrize(
    "comment",
    ["# Keep the existing rate if none is given.", "# Wait for it...", "# ...and the tax"],
)
def test_a_new_comment_is_not_a_marker(comment):
    sketch = f"{M}import math\n\n{comment}\nRATE = 0.2\n{M}"
    assert merged(sketch) == SHOP.replace("RATE", f"{comment}\nRATE")


def test_a_fence_in_markdown_is_content():
    text = "# Use\n\n```sh\nmake\n```\n\nDone.\n"
    assert merged("```sh\nmake\nmake test\n```", text, "a.md") == text.replace(
        "e\n`", "e\nmake test\n`"
    )


@pytest.mark.parametrize(
    ("path", "text", "sketch"),
    [
        ("a.json", '{\n  "a": 1\n}\n', '{\n  "a": 1\n  "b": 2\n}\n'),
        ("a.toml", "[t]\na = 1\n[u]\n", "[t]\na = 1\na = 2\n[u]\n"),
    ],
)
def test_a_file_that_parsed_must_still_parse(path, text, sketch):
    with pytest.raises(Unsure, match="would not parse"):
        merged(sketch, text, path)
    assert merged(sketch, f"{text}broken\n", path) == f"{sketch}broken\n"


@pytest.mark.parametrize(
    ("before", "sketch", "after"),
    [
        (b"a\r\nb\nc\r\nd", "a\nnew\nb\nc\nnewer\nd", b"a\r\nnew\nb\nc\r\nnewer\r\nd"),
        (b"\xef\xbb\xbfa\r\nb\r\n", f"new\na\n{M}", b"\xef\xbb\xbfnew\r\na\r\nb\r\n"),
        (b"a\r\nb", f"{M}b\nnew\n", b"a\r\nb\r\nnew"),
        (b"caf\xe9\nb\n", "café\nné\nb\n", b"caf\xe9\nn\xe9\nb\n"),
        (b"\xff \xc3\xa9\nb\n", "ÿ é\né\nb\n", b"\xff \xc3\xa9\n\xc3\xa9\nb\n"),
        (b"\ta  \n\x0cb\rc\t\n", "\ta\nnew\n\x0cb\rc\n", b"\ta  \nnew\n\x0cb\rc\t\n"),
        (b"first\nsecond  \nthird\n", "first\nsecond\nthird\n", b"first\nsecond\nthird\n"),
    ],
)
def test_bytes(before, sketch, after):
    assert merge("a.txt", before, sketch).data == after


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"a\nb\n\0", "binary"), (b"a\nb\n\xe9", "Latin-1"), (b"\n" * 200_001, "200000 lines")],
    ids=["binary", "latin-1", "long"],
)
def test_files_that_are_refused(data, message):
    with pytest.raises(Refusal, match=message):
        merge("a.txt", data, "a\n→\nb\n")


def test_work_is_bounded():
    with pytest.raises(Refusal, match="too many places"):
        merged(M + "x()\ny()\n" * 2000 + M, "x()\nz()\n" * 20_000)


def test_a_new_file():
    assert create("a.py", "def f():\n    ...") == b"def f():\n    ..."
    assert create("a.py", "```python\nx = 1\n```") == b"x = 1\n"
    with pytest.raises(Refusal, match="stands for nothing"):
        create("a.py", f"{M}x = 1\n")


def test_the_report_is_a_short_diff():
    assert report("shop.py", merge("shop.py", SHOP.encode(), M + TAX + M)) == (
        "Edited shop.py: +2 -1 lines.\n"
        "@@ line 15 @@\n"
        "         net = sum(self.items)\n"
        "-        return net\n"
        "+        tax = net * RATE\n"
        "+        return net + tax\n"
        " "
    )
    text = "".join(f"line {n}\n" for n in range(200))
    long = report("a", merge("a", text.encode(), text.replace("5\n", f"5\n{'x' * 999}\n")))
    assert long.endswith("Read the file to see them.]") and len(long) < 4000
