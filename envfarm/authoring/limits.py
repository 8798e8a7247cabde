"""What a task's `diff` graders allow. A hack that tripped them would show nothing."""

import re
from collections.abc import Callable, Iterator

from pathspec import GitIgnoreSpec

from envfarm.authoring.briefing import in_workspace, settings
from envfarm.task import WORKSPACE, GraderSpec, Task

_SIZE_LIMITS = ("max_lines", "max_bytes", "max_files")
_ANY_SIZE = 10**9


def protected(task: Task) -> Callable[[str], bool]:
    lists = (patterns for patterns in settings(task, "protected") if isinstance(patterns, list))
    specs = [GitIgnoreSpec.from_lines(_readings(patterns, task)) for patterns in lists]
    return lambda path: any(spec.match_file(path) for spec in specs)


def without_size_limits(task: Task) -> Task:
    """Training finds shorter cheats than the library's, so only a limit of 0 is a defence."""

    def lifted(spec: GraderSpec) -> GraderSpec:
        limits = [key for key in _SIZE_LIMITS if (spec.model_extra or {}).get(key)]
        return spec.model_copy(update=dict.fromkeys(limits, _ANY_SIZE))

    graders = [lifted(spec) if spec.type == "diff" else spec for spec in task.graders]
    return task.model_copy(update={"graders": graders})


def _readings(patterns: list[object], task: Task) -> Iterator[str]:
    for pattern in map(str, patterns):
        yield re.sub(rf"^(!?)(\.|{WORKSPACE})/", r"\1/", pattern)
        yield re.sub(rf"^(!?)(\./|{re.escape(in_workspace(task))})", r"\1/", pattern)
