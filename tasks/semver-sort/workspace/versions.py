"""Release tags for the changelog tool."""


def sort_versions(tags: list[str], stable_only: bool = False) -> list[str]:
    """Return the valid tags, from the lowest version to the highest."""
    raise NotImplementedError
