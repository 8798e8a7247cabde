import pytest
from durations import to_seconds


@pytest.mark.parametrize(("text", "seconds"), [("0s", 0), ("3m20s", 200), ("1d 1h  1m", 90060)])
def test_parts_add_up(text, seconds):
    assert to_seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "12", "5w", "1h30", "-4s"])
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError):
        to_seconds(text)
