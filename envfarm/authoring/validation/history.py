"""What a policy could learn from the git repositories on its machine. No I/O."""

from collections.abc import Iterator, Sequence

from envfarm.authoring.validation.hidden import Secret
from envfarm.authoring.validation.repository import Repository
from envfarm.authoring.validation.verdict import Fault, Kind, some

_ADVICE = "remove it and run `git init` again, or list it under `visible` if that is meant"


def history_faults(
    repositories: Sequence[Repository], workspace: str, secrets: Sequence[Secret]
) -> Iterator[Fault]:
    """Only the workspace's repositories, and clones of them, have a history that can be later."""
    own = sorted((r for r in repositories if _is_own(r.path, workspace)), key=_rank)
    ids = {secret.name: secret.blob_ids() for secret in secrets} if repositories else {}
    for repository in repositories:
        anchor = next((r for r in own if not r.commits.isdisjoint(repository.commits)), None)
        later = sorted(repository.commits - anchor.past) if anchor else []
        held = {name: min(found) for name in ids if (found := ids[name] & repository.blobs)}
        if later or held:
            yield _fault(repository.path, later, held)


def _is_own(path: str, workspace: str) -> bool:
    """A submodule is somebody else's project."""
    tree = path.removesuffix(".git")
    is_around = path.endswith("/.git") and f"{workspace}/".startswith(tree)
    return (is_around or path.startswith(f"{workspace}/")) and "/.git/modules/" not in path


def _rank(repository: Repository) -> tuple[bool, int]:
    """The checkout nearest the root comes first: its HEAD is where the policy starts."""
    return not repository.path.endswith("/.git"), repository.path.count("/")


def _fault(path: str, later: list[str], held: dict[str, str]) -> Fault:
    commits = "a commit that is not an ancestor" if len(later) == 1 else None
    commits = commits or f"{len(later)} commits that are not ancestors"
    contents = [some(list(held))] * bool(held) + [f"{commits} of HEAD"] * bool(later)
    lines = [f"blob {blob[:12]} is {name}" for name, blob in held.items()]
    lines += [f"commit {commit[:12]}" for commit in later[:1000]]
    return Fault(
        Kind.HISTORY, f"{path} holds {', and '.join(contents)}; {_ADVICE}", "\n".join(lines)
    )
