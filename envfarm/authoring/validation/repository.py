"""Lists what a git repository in a VM holds. Git runs in a VM, never on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

from envfarm.farm.trees import put_tree
from envfarm.farm.vm import VM
from envfarm.files import DIRECTORY, File, Tree

MAX_COPIED_BYTES = 256 << 20
_SECONDS = 1800
_LISTING = "/dev/shm/.objects"
_COPY = "/var/tmp/repository.git"
# Tags that are older than HEAD, and do not lead to it, are past releases.
_SCRIPT = f"""set -e
export GIT_DIR="$1" GIT_NO_REPLACE_OBJECTS=1 GIT_NO_LAZY_FETCH=1
exec >{_LISTING}
git cat-file --batch-all-objects --batch-check='%(objecttype) %(objectname)'
echo past
git rev-parse -q --verify HEAD >/dev/null || exit 0
now=$(git rev-list -1 --timestamp HEAD)
git for-each-ref --no-merged HEAD --no-contains HEAD refs/tags \\
    --format='%(objectname) %(committerdate:unix)%(*committerdate:unix)' |
while read -r tag date; do
    if [ -n "$date" ] && [ "$date" -lt "${{now%% *}}" ]; then echo "$tag"; fi
done | git rev-list HEAD --stdin
"""


class Unreadable(Exception):
    """Says why a repository could not be listed."""


@dataclass(frozen=True)
class Repository:
    path: str
    blobs: frozenset[str]
    commits: frozenset[str]
    """Loose or packed, and whether or not a ref, a stash or a reflog leads to them."""
    past: frozenset[str]
    """HEAD, its ancestors and earlier releases."""


async def read_repository(vm: VM, path: str) -> Repository:
    return Repository(path, *await _list_objects(vm, path))


async def copy_out(vm: VM, path: str, sizes: dict[str, int]) -> Tree:
    """For an image that cannot read its own repository."""
    if sum(sizes.values()) > MAX_COPIED_BYTES:
        raise Unreadable(
            f"it is over {MAX_COPIED_BYTES >> 20} MiB, and the image's git cannot read it"
        )
    tree = {"refs": DIRECTORY}
    for file, size in sizes.items():
        tree[file.removeprefix(f"{path}/")] = File(data=await vm.read(file, max_bytes=size))
    return tree


async def read_copy(vm: VM, path: str, copy: Tree) -> Repository:
    await put_tree(vm, _COPY, copy)
    return Repository(path, *await _list_objects(vm, _COPY))


async def _list_objects(vm: VM, path: str) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    result = await vm.exec(["sh", "-c", _SCRIPT, "sh", path], timeout=_SECONDS, cwd="/")
    if result.timed_out or result.exit_code:
        said = result.stderr.decode(errors="replace").strip()[-300:]
        raise Unreadable(f"git took over {_SECONDS} s" if result.timed_out else said)
    objects, _, past = (await vm.read(_LISTING)).decode(errors="replace").partition("past\n")
    lines = objects.splitlines()
    return _of_kind("blob ", lines), _of_kind("commit ", lines), frozenset(past.split())


def _of_kind(prefix: str, lines: Sequence[str]) -> frozenset[str]:
    return frozenset(line.removeprefix(prefix) for line in lines if line.startswith(prefix))
