"""A small repository with the habits of real ones, and a fix in its history."""

import subprocess

from support import write_files

FIX_SUBJECT = "Fix clamp by taking the min with high"
BEFORE_THE_FIX = '''def clamp(value, low, high):
    """The nearest number in the range."""
    return max(low, value)


def countdown(start):
    """The numbers from start down to 1."""
    numbers = []
    while start > 0:
        numbers.append(start)
        start -= 1
    return numbers


def untested(value):
    return value + value * 2 - 1
'''
NUMBERS = BEFORE_THE_FIX.replace("max(low, value)", "max(low, min(value, high))")
PYPROJECT = """[project]
name = "Odds.And-Ends"
version = "1.2"

[tool.pytest.ini_options]
addopts = "--cov=odds -n auto --strict-markers"
markers = ["quick: takes no time"]
"""
EXAMPLE = "A file that the manual and the tests both have.\n"
FILES = {
    "pyproject.toml": PYPROJECT,
    "CHANGELOG.md": "clamp now takes the min with high\n",
    "docs/source/release-notes.markdown": "clamp now takes the min with high\n",
    "conftest.py": "import pytest\n\n@pytest.fixture\ndef three():\n    return 3\n",
    "src/odds/__init__.py": "from importlib.metadata import version\n"
    "VERSION = version('odds-and-ends')\n",
    "src/odds/numbers.py": NUMBERS,
    "src/odds/words.py": "def shout(word):\n    return word.upper()\n",
    "src/odds/test_words.py": "from .words import shout\n\n"
    "def test_shout():\n    assert shout('hey') == 'HEY'\n",
    "docs/[an] example.txt": EXAMPLE,
    "tests/data/example.txt": EXAMPLE,
    "tests/data/top.txt": "10",
    "tests/test_numbers.py": """import os
import pytest
from odds.numbers import clamp, countdown

seen = []

@pytest.mark.quick
@pytest.mark.parametrize("value, expected", [(-5, 0), (4, 4), (50, 10)])
def test_clamp(value, expected):
    high = int(open("tests/data/top.txt").read())
    assert clamp(value, 0, high) == expected

def test_countdown(three):
    seen.append(1)
    assert countdown(three) == [3, 2, 1]

def test_nothing_to_count():
    assert countdown(0) == []

def test_needs_the_one_before():
    assert seen

def test_always_fails():
    import absent_library

def test_crashes():
    os._exit(3)
""",
}


def git(root, *arguments):
    identity = ("-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false")
    subprocess.run(["git", *identity, *arguments], cwd=root, check=True, capture_output=True)


def commit(root, subject, files):
    git(write_files(root, files), "init")
    git(root, "add", "--", *files)
    git(root, "commit", "-m", subject)
    return root


def make_checkout(root):
    commit(root, "Start", FILES | {"src/odds/numbers.py": BEFORE_THE_FIX})
    commit(root, FIX_SUBJECT, {"src/odds/numbers.py": NUMBERS})
    return write_files(root, {"build/lib/odds/numbers.py": NUMBERS, "notes.txt": "private"})
