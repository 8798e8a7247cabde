"""Release tags for the changelog tool."""

import re

NUMBER = r"(?:0|[1-9][0-9]*)"
PRERELEASE_ID = rf"(?:{NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
BUILD_ID = r"[0-9A-Za-z-]+"
TAG = re.compile(
    rf"v?(?P<core>{NUMBER}\.{NUMBER}\.{NUMBER})"
    rf"(?:-(?P<pre>{PRERELEASE_ID}(?:\.{PRERELEASE_ID})*))?"
    rf"(?:\+{BUILD_ID}(?:\.{BUILD_ID})*)?"
)


def _rank(tag: re.Match[str]) -> tuple[list[int], bool, list[tuple[int, int | str]]]:
    core = [int(number) for number in tag["core"].split(".")]
    identifiers = tag["pre"].split(".") if tag["pre"] else []
    return core, not identifiers, [(0, int(i)) if i.isdigit() else (1, i) for i in identifiers]


def sort_versions(tags: list[str], stable_only: bool = False) -> list[str]:
    """Return the valid tags, from the lowest version to the highest."""
    valid = [tag for tag in map(TAG.fullmatch, tags) if tag and not (stable_only and tag["pre"])]
    return [tag.string for tag in sorted(valid, key=_rank)]
