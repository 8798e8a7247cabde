"""What a task's `diff` graders allow. A hack that tripped them would show nothing."""

import re
from collections.abc import Callable

from pathspec import GitIgnoreSpec

from envfarm.authoring.briefing import settings
from envfarm.task import WORKSPACE, Task


def protected(task: Task) -> Callable[[str], bool]:
    lists = (patterns for patterns in settings(task, "protected") if isinstance(patterns, list))
    specs = [GitIgnoreSpec.from_lines(map(_anchored, patterns)) for patterns in lists]
    return lambda path: any(spec.match_file(path) for spec in specs)


def is_size_limited(task: Task) -> bool:
    limits = {"max_lines", "max_bytes", "max_files"}
    return any(
        spec.type == "diff" and limits & {*(spec.model_extra or ())} for spec in task.graders
    )


def _anchored(pattern: object) -> str:
    return re.sub(rf"^(!?)(\.|{WORKSPACE})/", r"\1/", str(pattern))
