import subprocess
import tempfile
from pathlib import Path

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from envfarm.diff import unified_diff
from envfarm.files import File
from support import write_files

contents = st.text("ab+-\\ \r\né", max_size=20).map(lambda text: File(data=text.encode()))
paths = st.sampled_from(["a.py", "b.py", "src/c.py"])


@settings(max_examples=60)
@given(st.dictionaries(paths, contents), st.dictionaries(paths, st.none() | contents))
def test_git_applies_the_diff(original, changes):
    diff = unified_diff(original, changes)
    assume(diff)
    with tempfile.TemporaryDirectory() as folder:
        root = write_files(Path(folder), {path: file.data for path, file in original.items()})
        subprocess.run(
            ["git", "apply", "--whitespace=nowarn"], input=diff.encode(), cwd=root, check=True
        )
        found = {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*.py")}
    assert found == {path: file.data for path, file in (original | changes).items() if file}


def test_binary_files_modes_and_odd_names_stay_on_their_own_lines():
    changes = {
        "blob": File(data=b"\0\1"),
        "run": File(data=b"x\n", mode=0o755),
        "odd\n+forged": File(),
        ".git/HEAD": File(data=b"ref: refs/heads/main\n"),
    }
    assert unified_diff({"run": File(data=b"x\n")}, changes).splitlines() == [
        "diff --git a/blob b/blob",
        "new file mode 100644",
        "Binary files /dev/null and b/blob differ",
        r'diff --git "a/odd\n+forged" "b/odd\n+forged"',
        "new file mode 100644",
        "diff --git a/run b/run",
        "old mode 100644",
        "new mode 100755",
    ]


def test_a_large_edit_gets_a_minimal_diff_and_a_huge_one_is_only_named():
    old = "".join(f"{n}\n" for n in range(16_000))
    new = "".join(f"{n}{'x' * (n % 2)}\n" for n in range(16_000))
    assert unified_diff({"a": File(data=old)}, {"a": File(data=new)}).count("\n-") == 1 + 8000
    flood = unified_diff({}, {f"{n:02}": File(data=b"\n" * 20_000) for n in range(60)})
    assert (flood.count("\n@@"), flood.count(" differ\n")) == (10, 50)
