"""Sketches as a model or a person writes them, which is less tidily than the tool asks."""

import pytest

from apply.samples import SHOP, M, merged
from envfarm.harness.apply.refusals import Refusal

JS = "// ... existing code ...\n"
SERVER = """\
const express = require('express');
const app = express();

function getUser(req, res) {
  const user = db.users.find(req.params.id);
  res.json(user);
}

function health(req, res) {
  res.send('ok');
}

app.get('/users/:id', getUser);
app.listen(3000);
"""
GET_POST = """\
function getPost(req, res) {
  const post = db.posts.find(req.params.id);
  res.json(post);
}

"""
COMPOSE = """\
services:
  web:
    image: nginx:1.25
    restart: always
    ports:
      - "80:80"
  db:
    image: postgres:15
    restart: always
volumes:
  data: {}
"""
TWINS = "def a(x):\n    x += 1\n    return x\n\n\ndef b(x):\n    x += 1\n    return x\n"
SMALL = "def add(a, b):\n    return a - b\n"
CLEAR = "    def clear(self):\n        self.items = []\n\n"
FILES = {"py": SHOP, "js": SERVER, "yml": COMPOSE, "twins.py": TWINS, "small.py": SMALL}

OBVIOUS = {
    "a line under its def": (
        "py",
        f"{M}def rounded(price):\n    cents = price * 1000\n{M}",
        [("* 100", "* 1000")],
    ),
    "a return, some way under its def": (
        "py",
        f"{M}    def total(self):\n        {M}        return round(net)\n{M}",
        [("return net", "return round(net)")],
    ),
    "a whole function": (
        "py",
        f"{M}def rounded(price):\n    return round(price, 2)\n",
        [(SHOP[SHOP.index("    cents =") :], "    return round(price, 2)\n")],
    ),
    "a guard at the top of a function": (
        "py",
        f"{M}def rounded(price):\n    assert price >= 0\n    cents = price * 100\n{M}",
        [("    cents =", "    assert price >= 0\n    cents =")],
    ),
    "a new method between two": (
        "py",
        f"{M}        return net\n\n{CLEAR}    def mean(self):\n{M}",
        [("    def mean", f"{CLEAR}    def mean")],
    ),
    "a new method before one": (
        "py",
        f"class Cart:\n    {M}\n{CLEAR}    def mean(self):\n        {M}",
        [("    def mean", f"{CLEAR}    def mean")],
    ),
    "an import and a body": (
        "py",
        f"import math\nimport os\n{M}def rounded(price):\n    cents = price * int(os.sep)\n"
        "    return math.floor(cents) / 100\n",
        [("math\n", "math\nimport os\n"), ("* 100", "* int(os.sep)")],
    ),
    "an import before the first": (
        "py",
        f"import json\nimport math\n{M}",
        [("import math", "import json\nimport math")],
    ),
    "a deletion": (
        "py",
        f"{M}    def total(self):\n        net = sum(self.items)\n{M}",
        [("        if not self.items:\n            return 0\n        net", "        net")],
    ),
    "a condition": (
        "py",
        f"{M}    def mean(self):\n        if len(self.items) < 1:\n            return 0\n{M}",
        [("mean(self):\n        if not self.items", "mean(self):\n        if len(self.items) < 1")],
    ),
    "one of two identical functions": (
        "twins.py",
        f"{M}def b(x):\n    x += 2\n    return x\n",
        [("b(x):\n    x += 1", "b(x):\n    x += 2")],
    ),
    "a small file, whole": ("small.py", "def add(a, b):\n    return a + b\n", [("-", "+")]),
    "a near copy between two braces": (
        "js",
        f"{JS}}}\n\n{GET_POST}function health(req, res) {{\n{JS}",
        [("function health", f"{GET_POST}function health")],
    ),
    "a function's body": (
        "js",
        f"{JS}function health(req, res) {{\n  res.json({{ up: true }});\n}}\n{JS}",
        [("send('ok')", "json({ up: true })")],
    ),
    "a function's body, with no last marker": (
        "js",
        f"{JS}function getUser(req, res) {{\n  res.json(req.user);\n}}\n",
        [("const user = db.users.find(req.params.id);\n  res.json(user)", "res.json(req.user)")],
    ),
    "a route": (
        "js",
        f"{JS}app.get('/users/:id', getUser);\napp.get('/health', health);\napp.listen(3000);\n",
        [("app.listen", "app.get('/health', health);\napp.listen")],
    ),
    "a value under its key": ("yml", f"{M}  db:\n    image: postgres:16\n{M}", [(":15", ":16")]),
    "a new key": (
        "yml",
        f"services:\n  {M}  db:\n    image: postgres:15\n    user: app\n    restart: always\n{M}",
        [(":15\n", ":15\n    user: app\n")],
    ),
    "a new item": (
        "yml",
        f'{M}    ports:\n      - "80:80"\n      - "443:443"\n{M}',
        [("  db:", '      - "443:443"\n  db:')],
    ),
}
AMBIGUOUS = {
    "either of two identical functions": ("twins.py", f"{M}    x += 2\n    return x\n{M}"),
    "an anchor that the file lacks": ("py", f"{M}    def median(self):\n        {M}        a()\n"),
    "a misremembered function": (
        "py",
        f"{M}def round_price(p):\n    c = p * 1000\n    return math.floor(c) / 1000\n{M}",
    ),
    "a line with no context": ("py", f"{M}        log(net)\n{M}"),
    "a key that two blocks have": ("yml", f"{M}    restart: never\n{M}"),
    "a line that may be added or may replace": ("js", f"{JS}  res.send('ok');\n{JS}  res.end();\n"),
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize("case", OBVIOUS)
def test_an_obvious_sketch_merges(case, line_end):
    kind, sketch, changes = OBVIOUS[case]
    text = expected = FILES[kind]
    for old, new in changes:
        expected = expected.replace(old, new, 1)
    result = merged(sketch, text.replace("\n", line_end), f"a.{kind}")
    assert result == expected.replace("\n", line_end)


@pytest.mark.parametrize("body", ["  res.json(req.user);\n", "  log();\n  res.json(user);\n"])
def test_a_forgotten_last_marker_deletes_no_later_function(body):
    text = SERVER[: SERVER.index("\napp.get")]
    sketch = f"{JS}function getUser(req, res) {{\n{body}}}\n"
    assert merged(sketch, text, "a.js").endswith(f"{body}}}\n\n{text[text.index('function h') :]}")


def test_the_last_brace_of_a_sketch_is_not_trusted_to_be_the_last_of_the_file():
    text = SERVER[: SERVER.index("\napp.get")]
    with pytest.raises(Refusal, match="would delete 'function health"):
        merged(f"{JS}  res.json(user);\n}}\n", text, "a.js")


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_an_ambiguous_sketch_is_refused(case):
    kind, sketch = AMBIGUOUS[case]
    with pytest.raises(Refusal):
        merged(sketch, FILES[kind], f"a.{kind}")
