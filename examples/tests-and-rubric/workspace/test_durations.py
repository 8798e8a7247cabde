from durations import to_seconds


def test_one_part():
    assert to_seconds("90s") == 90
