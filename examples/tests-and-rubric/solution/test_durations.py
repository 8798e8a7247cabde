from durations import to_seconds


def test_one_part():
    assert to_seconds("90s") == 90


def test_several_parts():
    assert to_seconds("1h30m") == 5400
