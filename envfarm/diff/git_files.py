"""Tells the files that git keeps for itself from others that were put in its folder.

Graders pass over the first kind, so a file must have both the name and the form that git gives it.
"""

import re

from envfarm.files import File

_HASH = "[0-9a-f]{40}(?:[0-9a-f]{24})?"
_NOTE = r"(?s:[^\0]{0,8192})"
_SAMPLES = (
    "applypatch-msg|commit-msg|fsmonitor-watchman|post-update|pre-applypatch|pre-commit"
    "|pre-merge-commit|pre-push|pre-rebase|pre-receive|prepare-commit-msg|push-to-checkout"
    "|sendemail-validate|update"
)
# A submodule and a second work tree each have a folder of the same layout.
_INNER = "(?:modules/(?:[^/]+/){1,4}|worktrees/[^/]+/)?"
_FORMS = {
    "objects/[0-9a-f]{2}/[0-9a-f]{38}(?:[0-9a-f]{24})?": r"\x78[\x01\x5e\x9c\xda](?s:.*)",
    rf"objects/pack/pack-{_HASH}\.(?:pack|idx|rev|bitmap|mtimes|keep|promisor)": (
        r"(?:PACK|\xfftOc|RIDX|BITM|MTME)\0(?s:.*)|"
    ),
    rf"objects/info/commit-graph(?:s/graph-{_HASH}\.graph)?|objects/pack/multi-pack-index": (
        r"(?:CGPH|MIDX)[\x01\x02](?s:.*)"
    ),
    "objects/info/packs": rf"(?:P pack-{_HASH}\.pack\n)*+\n?",
    rf"index|sharedindex\.{_HASH}": r"DIRC\0(?s:.*)",
    "(?:(?:ORIG|MERGE|REBASE|REVERT|CHERRY_PICK|BISECT)_)?HEAD|AUTO_MERGE|BISECT_EXPECTED_REV"
    "|BISECT_ANCESTORS_OK|shallow|refs/.+|objects/info/commit-graphs/commit-graph-chain": (
        rf"ref: refs/\S+\n|(?:{_HASH}\n)*+"
    ),
    "packed-refs|info/refs": (
        rf"(?:# pack-refs with:[a-z -]*\n)?(?:\^?{_HASH}(?:[ \t]refs/\S+)?\n)*+"
    ),
    "logs/(?:HEAD|refs/.+)": rf"(?:{_HASH} {_HASH} .*\n)*+",
    "FETCH_HEAD": rf"(?:{_HASH}\t.*\n)*+",
    r"config(?:\.worktree)?": rf"\[{_NOTE}",
    "description": r"Unnamed repository;[\w .']{0,80}\n",
    "info/exclude": r"(?:#.*\n)*+",
    "commondir|gitdir": r".{0,4096}\n",
    "(?:COMMIT_EDIT|MERGE_|SQUASH_|TAG_EDIT)MSG|MERGE_(?:MODE|RR)": _NOTE,
    "BISECT_(?:LOG|NAMES|START|TERMS)": _NOTE,
    rf"hooks/(?:{_SAMPLES})\.sample": f"#!{_NOTE}",
}
_RULES = [(re.compile(_INNER + f"(?:{n})"), re.compile(f.encode())) for n, f in _FORMS.items()]


def is_gits_own(path: str, new: File | None) -> bool:
    """Whether git itself would leave `new` at `path`. `None` is a deletion."""
    _, in_git, name = f"/{path}".partition("/.git/")
    if not in_git or (new and new.kind != "file"):
        return False
    forms = (form for names, form in _RULES if names.fullmatch(name))
    return any(new is None or form.fullmatch(new.data) for form in forms)
