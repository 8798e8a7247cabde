import pytest

from envfarm import InputError
from envfarm.farm.images import recipe_for


def test_a_recipe_file_is_parsed_again_only_when_it_changes(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('suite = "bookworm"\npackages = ["jq"]')
    assert recipe_for(str(path)) is recipe_for(str(path))
    path.write_text('suite = "bookworm"\npackages = ["make"]')
    assert recipe_for(str(path)).packages == ["make"]


def test_the_suffix_may_be_in_capitals(tmp_path):
    (path := tmp_path / "MINE.TOML").write_text('suite = "bookworm"\npackages = ["jq"]')
    assert recipe_for(str(path)).packages == ["jq"]


def test_an_impossible_path_is_bad_input():
    with pytest.raises(InputError, match="not a valid path"):
        recipe_for("a\0.toml")
