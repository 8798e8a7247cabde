"""The set-up commands that bring a SWE image's repository to where a row starts."""

import base64
import shlex
from collections.abc import Iterable

TESTBED = "/testbed"
PROFILE = "/etc/testbed.sh"
"""Read by each bash. The images activate their conda environment in interactive shells only."""
MOST_PATCH_BYTES = 4 << 20

_CHUNK_CHARS = 28_000
# In memory, so that no block of the disk ever holds them.
_BUG, _SCRIPT = "/dev/shm/bug.patch", "/dev/shm/setup.sh"
_WRITE_PROFILE = f"""cat >{PROFILE} <<'END'
if [ -z "$CONDA_DEFAULT_ENV" ] && [ -d /opt/miniconda3/envs/testbed ]; then
    export CONDA_DEFAULT_ENV=testbed CONDA_PREFIX=/opt/miniconda3/envs/testbed
    export PATH=$CONDA_PREFIX/bin:/opt/miniconda3/condabin:$PATH
fi
END
[ -n "$(ls -A)" ] || {{ echo "the image has nothing in $PWD"; exit 1; }}
"""
# The official images add one commit of their own, with what installing the project changed.
_GO_TO_BASE = """
git rev-parse --git-dir >/dev/null
git cat-file -e "$base^{commit}" || { echo "the image's repository lacks $base"; exit 1; }
at=$(git rev-parse HEAD)
[ "$(git log -1 --format=%s)" != SWE-bench ] || at="$at $(git log -1 --format=%P)"
case $at in
    *"$(git rev-parse "$base^{commit}")"*) ;;
    *) git diff --name-only -z HEAD "$base" | xargs -0 -r bash -c "$forget" -
       git checkout -q -f --detach "$base";;
esac
"""
# Copying what HEAD reaches is surer than hunting down each place where git keeps the rest.
_KEEP_ONLY_THE_PAST = """
fresh=$(mktemp -d)/.git
git init -q "${fresh%/*}"
git for-each-ref --merged HEAD --format='update %(refname) %(objectname)' refs/tags >"$fresh/wanted"
echo "update refs/heads/main $(git rev-parse HEAD)" >>"$fresh/wanted"
cut -d' ' -f3 "$fresh/wanted" | git pack-objects -q --revs "$fresh/objects/pack/pack" >/dev/null
for kept in shallow modules info/exclude; do
    [ ! -e ".git/$kept" ] || mv ".git/$kept" "$fresh/$kept"
done
rm -rf .git
mv "$fresh" .git
git update-ref --stdin <.git/wanted
rm .git/wanted
git symbolic-ref HEAD refs/heads/main
git reset -q
"""
_START_A_HISTORY = """
kept=$(mktemp -d)
[ ! -d .git/modules ] || mv .git/modules "$kept"
rm -rf .git
git init -q
[ ! -d "$kept/modules" ] || mv "$kept/modules" .git
git symbolic-ref HEAD refs/heads/main
git add -A
git -c gc.auto=0 -c user.name=envfarm -c user.email=envfarm@localhost commit -q -m 'Initial commit'
"""
_FORGET_BYTECODE = """for path; do
    name=${path##*/}
    [ "$name" = "${name%.py}" ] ||
        rm -f -- "${path}c" "${path}o" "${path%"$name"}__pycache__/${name%.py}"[.-]*py[co]
done"""
_FORGET = f"forget={shlex.quote(_FORGET_BYTECODE)}\n"


def at_base_commit(commit: str) -> list[str]:
    """An image with no repository has no history to hide, and is taken as it is."""
    start = f"{_WRITE_PROFILE}[ -e .git ] || exit 0\n{_FORGET}base={shlex.quote(commit or 'HEAD')}"
    return [start + _GO_TO_BASE + _KEEP_ONLY_THE_PAST]


def with_bug(patch: str, changed: Iterable[str], hidden: list[str]) -> list[str]:
    """The original is left in no commit, object or bytecode."""
    script = f"""{_WRITE_PROFILE}{_FORGET}{applying(_BUG)}
rm -f -- {_BUG} {_SCRIPT} {shlex.join(hidden)}
bash -c "$forget" - {shlex.join([*changed, *hidden])}
rm -rf .pytest_cache .mypy_cache
{_START_A_HISTORY}"""
    return [*_writing(_BUG, patch), *_writing(_SCRIPT, script), f"bash -e {_SCRIPT}"]


def applying(path: str, flags: str = "") -> str:
    """Some published patches apply only with the fuzz that the harnesses allow."""
    loosely = f"patch {flags} --force --fuzz=5 --no-backup-if-mismatch -p1 -i {path}"
    return f"git apply {flags} --whitespace=nowarn {path} || {loosely}"


def _writing(path: str, text: str) -> list[str]:
    encoded = base64.b64encode(text.encode()).decode()
    chunks = (encoded[at : at + _CHUNK_CHARS] for at in range(0, len(encoded), _CHUNK_CHARS))
    return [f"echo {chunk} | base64 -d >>{path}" for chunk in chunks]
