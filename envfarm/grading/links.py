"""Keeps a submitted symlink from standing in for a hidden file, such as an expected output."""

import os
import posixpath
from collections.abc import Mapping
from itertools import dropwhile

from envfarm.files import Changes, File
from envfarm.task import TESTS, WORKSPACE

# /proc and /dev have links of their own, which lead anywhere.
_FORBIDDEN_ROOTS = {"", TESTS.strip("/"), "proc", "dev"}


def without_links_to_tests(
    changes: Mapping[str, File | None], workspace: str = WORKSPACE
) -> Changes:
    """Such a link is laid down as a deletion."""
    links = {path: file for path, file in changes.items() if file and file.kind == "symlink"}
    unsafe = (path for path, link in links.items() if _may_reach(f"{workspace}/{path}", link.data))
    return {**changes, **dict.fromkeys(unsafe)}


def _may_reach(path: str, target: bytes) -> bool:
    text = os.fsdecode(target)
    # A leading `..` climbs real folders. A later one may follow a link, and then leads anywhere.
    if ".." in dropwhile(lambda part: part in ("", ".", ".."), text.split("/")):
        return True
    place = posixpath.normpath(posixpath.join(posixpath.dirname(path), text))
    return place != os.devnull and place.lstrip("/").partition("/")[0] in _FORBIDDEN_ROOTS
