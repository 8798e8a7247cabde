"""Finds what a submission's files started as, where set-up or the image had a hand in them.

They are read from a clean clone, because the policy's own machine could say anything.
"""

from contextlib import suppress

from envfarm.diff.git_files import is_gits_own
from envfarm.farm.trees import Reported, look_up
from envfarm.farm.vm import VM
from envfarm.files import Changes, File, Submission, Tree, unread
from envfarm.guest.trees import is_bytecode
from envfarm.task import Task

MAX_ORIGINAL_BYTES = 64 << 20
# The policy chooses the paths. Together, these keep a request within a frame.
_LONGEST_PATH = 4096
_BATCH_PATHS = 100


def starts_as_given(task: Task, files_found: int) -> bool:
    """Whether the task's `workspace` is all that its policy starts with."""
    if task.setup or task.services:
        return False
    given = (path for path, file in task.workspace.items() if file.kind != "directory")
    return files_found == sum(not any(map(is_bytecode, path.split("/"))) for path in given)


async def with_originals(clean: VM, workspace: Tree, submission: Submission) -> Submission:
    # A service may be writing.
    await clean.link.call("kill_all")
    found = await _read(clean.as_root(), submission)
    originals = {p: found.get(p) for p in submission if found.get(p) != workspace.get(p)}
    return Submission(submission, originals, submission.order)


async def _read(vm: VM, submission: Submission) -> Changes:
    """Small files come first. Those past the limit are `unread`, which is no fault."""
    paths = [path for path in submission if len(path) <= _LONGEST_PATH]
    found: Changes = {}
    large: list[Reported] = []
    room = MAX_ORIGINAL_BYTES
    for start in range(0, len(paths), _BATCH_PATHS):
        for entry in await look_up(vm, paths[start : start + _BATCH_PATHS]):
            path, kind, mode, size, data = entry
            found[path] = unread(mode)
            # `git gc` deletes whole packs, and no grader looks inside them.
            if kind == "deleted" or (submission.get(path) is None and is_gits_own(path, None)):
                continue
            if kind == "large":
                large.append(entry)
            elif size <= room:
                found[path], room = File(data=data, kind=kind, mode=mode), room - size
    for path, _, mode, size, _ in sorted(large, key=lambda entry: entry.size):
        if size <= room:
            room -= size
            with suppress(OSError):
                found[path] = File(data=await vm.read(path, max_bytes=size), mode=mode)
    return found
