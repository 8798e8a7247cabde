import pytest

from envfarm.cluster import sources
from envfarm.errors import InputError
from support import write_files

PLUGIN = """
import json, envfarm
import helper
from pathlib import Path
HERE = Path(__file__).parent

def grade(name):
    from package.inner import thing
    (HERE / "words.txt", HERE / f"cases/{name}.json", HERE / ".env", HERE / "../outside.txt")
    (HERE / "runs", os.path.join(HERE, "deep/one.csv"), HERE / "/etc/hostname", HERE / "")
    return "mentioned.txt"
"""
NEEDED = {
    "plugin.py": PLUGIN,
    "helper.py": "\ufeffimport second\r\n",
    "second.py": "import helper, plugin",
    "package/__init__.py": "",
    "package/inner.py": "def broken(",
    "package/table.bin": b"\xff",
    "words.txt": "",
    "cases/a b.json": "",
    "deep/one.csv": "",
}
OTHERS = [
    *("unused.py", "mentioned.txt", ".env", "../outside.txt", "deep/two.csv", "envfarm/a.py"),
    *("package/.key", "package/__pycache__/a.pyc", "runs/a/run.json", "runs/a/transcripts/a.json"),
]


def test_a_plugin_takes_what_it_names_and_nothing_else(tmp_path):
    root = write_files(tmp_path / "my tasks", NEEDED | dict.fromkeys(OTHERS, ""))
    files = sources.gather(root / "plugin.py", root)
    assert files == {root / name: (root / name).read_bytes() for name in NEEDED}


def test_too_much_is_refused_unread(tmp_path):
    write_files(tmp_path, {"plugin.py": "open(Path(__file__).with_name('model.bin'))"})
    with (tmp_path / "model.bin").open("wb") as model:
        model.truncate(1 << 40)
    with pytest.raises(InputError, match=r"plugin.py: with .*model.bin, it needs more than the 64"):
        sources.gather(tmp_path / "plugin.py", tmp_path)
