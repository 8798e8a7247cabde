"""What a policy must not be able to read. All of it stays on the host."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from pathspec import GitIgnoreSpec

from envfarm.errors import InputError
from envfarm.files import File
from envfarm.task import TESTS, Task

_BOM = b"\xef\xbb\xbf"
_SCRIPT = "solve.sh"
# Less than this, and unrelated files are equal by chance.
_LEAST_BYTES = 16
_FILLER = re.compile(rb"^[ \t]*(#|//|import |from \S+ import ).*|\s", re.MULTILINE)
_BOILERPLATE = ("LICENSE*", "COPYING*", ".git*")
_TEST_BOILERPLATE = (
    *("__init__.py", "conftest.py", "pytest.ini", "tox.ini", "setup.cfg", "pyproject.toml"),
    *("package.json", "package-lock.json", "requirements*.txt", "README*"),
)
_NO_ANSWER = GitIgnoreSpec.from_lines(_BOILERPLATE)
_NO_TEST = GitIgnoreSpec.from_lines(_BOILERPLATE + _TEST_BOILERPLATE)


@dataclass(frozen=True)
class Secret:
    name: str
    data: bytes
    replaces: str | None = None
    """The path in the VM that it is the solved version of. If that is the same, it is no secret."""

    @cached_property
    def spellings(self) -> set[bytes]:
        """An editor or git may have changed its line ends, or given it a byte order mark."""
        unix = self.data.removeprefix(_BOM).replace(b"\r\n", b"\n")
        bodies = (unix, unix.replace(b"\n", b"\r\n"))
        return {self.data, *(mark + body for mark in (b"", _BOM) for body in bodies)}

    def blob_ids(self) -> set[str]:
        """As git names it, in either kind of repository."""
        blobs = (b"blob %d\0%s" % (len(data), data) for data in self.spellings)
        return {
            hashlib.new(kind, blob).hexdigest() for blob in blobs for kind in ("sha1", "sha256")
        }


class Visible:
    """A task's `visible` patterns. One that starts with / is a path in the VM."""

    def __init__(self, patterns: Sequence[str], workspace: str) -> None:
        self._workspace = workspace.rstrip("/") + "/"
        absolute = [pattern for pattern in patterns if pattern.removeprefix("!").startswith("/")]
        try:
            self._anywhere = GitIgnoreSpec.from_lines(absolute)
            self._within = GitIgnoreSpec.from_lines(p for p in patterns if p not in absolute)
        except (ValueError, re.error) as error:
            raise InputError(f"visible: {error}") from None

    def __contains__(self, path: str) -> bool:
        relative = path.removeprefix(self._workspace)
        return self._anywhere.match_file(path) or (
            relative != path and self._within.match_file(relative)
        )


def secrets_of(task: Task, workspace: str, fixed: Mapping[str, File | None]) -> list[Secret]:
    """`fixed` has the files of the workspace that the solution changed, as it left them."""
    has_script = _SCRIPT in task.solution
    public = _public_tests(task)
    found = [
        Secret(f"tests/{path}", data)
        for path, data in _contents(task.tests, _NO_TEST)
        if path not in public
    ]
    found += [
        Secret(f"solution/{path}", data, None if has_script else f"{workspace}/{path}")
        for path, data in _contents(task.solution, _NO_ANSWER)
    ]
    found += [
        Secret(f"{path} as {_SCRIPT} leaves it", data, f"{workspace}/{path}")
        for path, data in _contents(fixed if has_script else {}, _NO_ANSWER)
    ]
    return found


def _contents(tree: Mapping[str, File | None], dull: GitIgnoreSpec) -> Iterator[tuple[str, bytes]]:
    for path, file in tree.items():
        is_candidate = file and file.kind == "file" and not dull.match_file(path)
        if file and is_candidate and len(_FILLER.sub(b"", file.data[:100_000])) >= _LEAST_BYTES:
            yield path, file.data


def _public_tests(task: Task) -> set[str]:
    """Helpers that the submission may read, and files whose tests pass from the start."""
    kept = _files_listed(task, "pass_to_pass") - _files_listed(task, "fail_to_pass")
    return kept | _files_listed(task, "helpers")


def _files_listed(task: Task, key: str) -> set[str]:
    """A name in a grader's list stands for a test, its file or a folder."""
    lists = ((spec.model_extra or {}).get(key) for spec in task.graders)
    names = {
        str(name).partition("::")[0].removeprefix(f"{TESTS}/").rstrip("/")
        for each in lists
        if isinstance(each, list)
        for name in each
    }
    names |= {name.removeprefix("tests/") for name in names}
    return {
        path
        for path in task.tests
        if any(path[: end.start()] in names for end in re.finditer("/|$", path))
    }
