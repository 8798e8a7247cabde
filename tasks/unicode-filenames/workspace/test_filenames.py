from filenames import assign_names


def test_collisions_are_numbered() -> None:
    assert assign_names(["notes.txt", "Notes.txt"]) == ["notes.txt", "Notes (2).txt"]


def test_the_extension_survives_shortening() -> None:
    assert assign_names(["quarterly-report.pdf"], limit=13) == ["quarterly.pdf"]
