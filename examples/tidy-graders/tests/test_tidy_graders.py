from tidy_graders import Compiles, NoLeftovers

from envfarm.testing import grade


def test_only_new_leftovers_count():
    before = {"a.py": "# TODO: old\n"}
    assert grade(NoLeftovers(), {"a.py": "# TODO: old\nx = 1\n"}, workspace=before).value == 1
    assert grade(NoLeftovers(), {"b.py": "# TODO: new\n"}, workspace=before).value == 0.5


def test_a_syntax_error_scores_0():
    assert grade(Compiles(), {"a.py": "x = 1"}).value == 1
    assert "SyntaxError" in grade(Compiles(), {"a.py": "x ="}).reason
