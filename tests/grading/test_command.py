"""The `command` grader, and the formats that it reads."""

from xml.etree.ElementTree import Element, SubElement, tostring

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm_graders.command import read_reward
from envfarm_graders.junit import read_junit
from envfarm_graders.pytest import Pytest
from envfarm_graders.required import Result
from support import ADD_TEST, BUGGY, FIXED, score

PASSING = '<testsuite><testcase classname="c" name="t"/></testsuite>'


def command(text, **keys):
    return {"type": "command", "command": text, **keys}


@pytest.mark.vm
@pytest.mark.parametrize(("answer", "value"), [("6 * 7", 1), ("6 + 7", 0)])
async def test_a_test_in_another_language_is_read_by_its_exit_status(farm, answer, value):
    tests = {"check.pl": 'require "./answer.pl"; answer() == 42 or die "wrong answer"'}
    files = {"answer.pl": f"sub answer {{ {answer} }} 1"}
    result = await score(farm, command("perl /tests/check.pl"), files, tests=tests)
    assert result.value == value and ("wrong answer" in result.reason) == (not value)


@pytest.mark.vm
async def test_a_command_that_hangs_scores_0_whatever_it_wrote(sandboxes):
    grader = command("echo 1 >reward; sleep 600", reward_file="reward", timeout=1)
    result = await score(sandboxes, grader, {})
    assert (result.value, result.timed_out) == (0, True)


@pytest.mark.vm
@pytest.mark.parametrize(
    ("code", "keys", "value"),
    [
        (FIXED, {}, 0),
        (FIXED, {"fail_to_pass": ["test_calc::test_add"]}, 1),
        (BUGGY, {"fail_to_pass": ["test_calc"]}, 0),
        (FIXED, {"fail_to_pass": ["test_calc", "test_skip"], "partial": True}, 0.5),
        (FIXED, {"fail_to_pass": ["test_calc"], "pass_to_pass": ["test_calc::test_gone"]}, 0),
    ],
)
async def test_a_real_runners_junit_report_is_read_test_by_test(sandboxes, code, keys, value):
    tests = {"test_calc.py": ADD_TEST, "test_skip.py": "import pytest\ndef test(): pytest.skip()"}
    grader = command("python3 -m pytest /tests --junitxml /tmp/r.xml", junit="/tmp/r.xml", **keys)
    assert (await score(sandboxes, grader, {"calc.py": code}, tests=tests)).value == value


@pytest.mark.vm
@pytest.mark.parametrize(
    ("text", "value", "reason"),
    [
        ('cp good out/a.xml; sed s/t\\"/u\\"/ good >out/b.xml', 1, "2 of 2 tests passed"),
        ("cp good out/a.xml; exit 3", 0, "exit code 3"),
        ("echo '<testsuite/>' >out/a.xml", 0, "0 of 0 tests passed"),
        ("echo '<testsuite' >out/a.xml", 0, "not JUnit XML"),
        ("mkfifo out/a.xml", 0, "Not a regular file"),
        ("truncate -s 17M out/a.xml", 0, "Larger than"),
        ("true", 0, "No such file"),
    ],
)
async def test_only_reports_that_the_command_wrote_count(sandboxes, text, value, reason):
    files = {"good": PASSING, "out/planted.xml": PASSING.replace('"t"', '"planted"')}
    result = await score(sandboxes, command(text, junit="out/*.xml"), files)
    assert result.value == value and reason in result.reason


@pytest.mark.vm
@pytest.mark.parametrize(
    ("text", "value"),
    [("echo 0.25 >out/reward; exit 1", 0.25), ("true", 0), ("echo 2 >out/reward", 0)],
)
async def test_a_reward_file_is_the_score_unless_it_was_planted(sandboxes, text, value):
    grader = command(text, reward_file="out/reward")
    assert (await score(sandboxes, grader, {"out/reward": "1"})).value == value


@pytest.mark.parametrize(
    ("data", "value"),
    [(b"1\n", 1), (b"\xef\xbb\xbf 0.5\r\n", 0.5), (b".5", 0.5), (b'{"reward": 0, "note": 1}', 0)],
)
def test_a_reward_is_a_number_or_json(data, value):
    assert read_reward(data) == value


@pytest.mark.parametrize("data", [b"", b"NaN", b"-1", b"1.5", b"true", b"1\n0", b"\xff", b"{}"])
def test_anything_else_is_no_reward(data):
    with pytest.raises(ValueError, match="a number from 0 to 1"):
        read_reward(data)


NAMES = st.text(st.characters(codec="utf-8", min_codepoint=33, max_codepoint=0x2FFF), min_size=1)


@given(st.lists(st.tuples(NAMES, st.sampled_from([None, "failure", "error", "skipped"]))))
def test_a_junit_test_passed_only_if_no_report_of_it_says_otherwise(cases):
    root = suite = Element("testsuites")
    for name, fault in cases:
        suite = SubElement(suite, "testsuite")
        SubElement(SubElement(suite, "testcase", name=name), fault or "system-out")
    results = read_junit([tostring(root)])
    assert results.keys() == {name for name, _ in cases}
    faulty = {name for name, result in results.items() if result.outcome != "passed"}
    assert faulty == {name for name, fault in cases if fault}


def test_a_junit_test_can_be_marked_as_not_run():
    assert read_junit([b'<testcase name="t" status="notrun"/>'])["t"].outcome == "not run"


@pytest.mark.parametrize(
    "document",
    [b'<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', b'<?xml version="1.0" encoding="x"?><a/>', b""],
)
def test_hostile_xml_is_refused(document):
    with pytest.raises(ValueError, match="not JUnit XML"):
        read_junit([document])


@pytest.mark.parametrize(
    ("suite", "failed"),
    [
        ('<testsuite name="s"><error message="boom"/></testsuite>', {"s": "error: boom"}),
        ("<failure>boom</failure>", {"testsuites": "failed: boom"}),
        ('<testsuite name="s" errors="1"/>', {"s": "error: the "}),
        ('<testsuite errors="0" failures=""><skipped/></testsuite>', {}),
        ('<testsuite failures="1"><testcase name="f"><flakyFailure/></testcase></testsuite>', {}),
    ],
)
def test_a_suite_can_fail_outside_its_tests(suite, failed):
    results = read_junit([f"<testsuites>{PASSING}{suite}</testsuites>".encode()])
    faults = {name: str(result) for name, result in results.items() if result.outcome != "passed"}
    assert faults.keys() == failed.keys()
    assert all(faults[name].startswith(start) for name, start in failed.items())


@pytest.mark.parametrize(
    ("element", "count", "message"),
    [
        (b"<testcase/>", 50_001, "^over 100000 tests"),
        (b'<testsuite errors="1"/>', 50_001, "^over 100000 tests"),
        (b"'", 750_001, "^over 1500000 quotation"),
        (b"<a/>", 250_000, "^over 500000 XML"),
    ],
)
def test_a_flood_is_refused_before_its_end_is_read(element, count, message):
    start = b"<s>" + element * count
    with pytest.raises(ValueError, match=message):
        read_junit([start + b"</s>", start + b"<<<"])


def test_a_score_stores_a_bounded_number_of_checks_and_counts_them_all():
    results = {f"{n}{'x' * 1000}": Result("passed") for n in range(3999)}
    grader = Pytest(partial=True)
    result = grader.score_results(results | {"last": Result("failed")}, "")
    assert result.value == 3999 / 4000 and result.reason.startswith("3999 of 4000")
    assert (len(result.checks), result.checks[-1].name) == (1000, "last")
    assert len(result.model_dump_json()) < 400_000
