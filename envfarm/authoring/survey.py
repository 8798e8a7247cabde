"""What a policy can learn of a task by looking round its machine."""

import re
from dataclasses import dataclass

from envfarm.task import WORKSPACE

_TEST_FILE = re.compile(
    r"(^|/)(tests?|spec|__tests__)/|(^|/)(test[_-][^/]*|[^/]*[_.-](test|spec)|tests?)\.\w+$"
)
_TEST_SCRIPT = re.compile(r"(^|/)(run[_-]?tests?|tests?|check|verify|grade|ci)(\.sh|\.py)?$")


@dataclass(frozen=True)
class Survey:
    paths: list[str]
    """The files of the workspace, after set-up."""
    code: list[str]
    """The programs and modules that graders are likely to run, best first. Some do not exist."""
    data: list[str]
    """The other files that the task names, such as an output to write."""
    tests: list[str]
    """The tests that can be read. An absolute path is a copy outside the workspace."""
    texts: dict[str, str]
    """The content of `code`, `tests` and the README."""
    elsewhere: list[str]
    """Repositories, and files anywhere on the machine whose names suggest an answer."""
    workspace: str = WORKSPACE
    is_root: bool = True


def is_test(path: str) -> bool:
    return bool(_TEST_FILE.search(path)) or path.rpartition("/")[2] == "conftest.py"


def is_test_script(path: str) -> bool:
    return bool(_TEST_SCRIPT.search(path))
