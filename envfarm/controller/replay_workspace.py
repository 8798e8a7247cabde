"""Holds a replayed workspace against the stored submission. The VM's processes go on."""

from dataclasses import dataclass, replace

from envfarm.farm.farm import Farm
from envfarm.farm.originals import with_originals
from envfarm.farm.trees import date_in_order, put_tree, read_changes
from envfarm.farm.vm import VM
from envfarm.files import Changes, Submission, is_unread


@dataclass(frozen=True)
class Drift:
    """The paths that the replay left otherwise than the episode did."""

    put_right: list[str]
    left: list[str]


async def reconcile(farm: Farm, vm: VM, submitted: Submission, has_services: bool) -> Drift:
    """Raises `OSError` if the workspace cannot be read or written.

    Nothing is written while a process runs: an old database or pid file could break it.
    """
    replayed = await read_changes(vm)
    # What only one of the two changed, the other has as it started.
    start = await _at_the_start(farm, vm, sorted(replayed.keys() ^ submitted.keys()))
    then, now = start | dict(submitted), start | dict(replayed)
    unlike = [path for path in sorted(then) if then[path] != now[path]]
    if not unlike or has_services or await vm.link.has_processes():
        return Drift([], unlike)
    known = {path: then[path] for path in unlike if not is_unread(then[path])}
    await put_tree(vm, vm.workspace, known, owned=True)
    await date_in_order(vm, submitted.order)
    return Drift(list(known), [path for path in unlike if path not in known])


async def _at_the_start(farm: Farm, vm: VM, paths: list[str]) -> Changes:
    assert vm.origin
    absent: Changes = dict.fromkeys(paths)
    if not paths:
        return absent
    async with farm.restore(replace(vm.origin, egress=())) as clean:
        return absent | dict((await with_originals(clean, {}, Submission(absent))).originals)
