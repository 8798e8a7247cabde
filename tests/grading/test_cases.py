"""The `cases` grader: its comparisons, its keys, and real submissions."""

import json
import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm import InputError
from envfarm.farm.link import Link
from envfarm.grading.loading import graders_of
from envfarm_graders.cases.comparison import Tolerance, same_output, same_value
from support import ADD_CASES, BUGGY, FIXED, add_task, add_task_folder, envfarm, score

vm = pytest.mark.vm

FLOATS = st.floats(allow_nan=False, allow_infinity=False)
NUMBERS = FLOATS | st.integers() | st.integers(-(10**400), 10**400)
BOUNDS = st.floats(0, 1e6)
TOLERANCES = st.builds(Tolerance, absolute=BOUNDS, relative=BOUNDS)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=8,
)
WIDE = Tolerance(absolute=1e300, relative=1e300)


@given(VALUES, st.none() | TOLERANCES)
def test_a_value_equals_its_copy_and_no_wrapping_of_it(value, tolerance):
    assert same_value(json.loads(json.dumps(value)), value, tolerance)
    assert not same_value([value], value, tolerance)
    assert not same_value([value], [value, value], tolerance)
    assert not same_value({"a": value}, {"a": value, "b": None}, tolerance)


@given(NUMBERS, NUMBERS, TOLERANCES)
def test_a_tolerance_agrees_with_rational_arithmetic_at_any_depth_and_in_output(a, b, tolerance):
    numbers = a, b, tolerance.absolute, tolerance.relative
    got, expected, absolute, relative = (Fraction(repr(number)) for number in numbers)
    near = abs(got - expected) <= max(absolute, relative * abs(expected))
    assert same_value({"k": [0, a]}, {"k": [0, b]}, tolerance) == (near or a == b)
    assert same_output(f"x {a} y\n", f"x {b} y", tolerance=tolerance) == near


@given(st.integers(-(10**400), 10**400), st.integers(0, 1000))
def test_the_bound_is_exact_for_integers_of_any_size(number, margin):
    tolerance = Tolerance(absolute=margin)
    for sign in (1, -1):
        assert same_value(number + sign * margin, number, tolerance)
        assert not same_value(number + sign * (margin + 1), number, tolerance)


@given(NUMBERS, st.sampled_from([math.nan, math.inf, -math.inf, True, False, None, "0"]))
def test_no_tolerance_admits_what_is_not_a_finite_number(expected, got):
    assert not same_value(got, expected, WIDE)
    assert not same_output(json.dumps(got), str(expected), tolerance=WIDE)


def test_plain_values_compare_strictly():
    assert same_value([1.0, {"a": None}], [1, {"a": None}])
    assert not same_value(0.1 + 0.2, 0.3) and not same_value(float(2**53), 2**53 + 1)
    assert not same_value([1], [True], WIDE) and not same_value({"a": 0}, {"a": False})
    assert same_value(1.1, 1, Tolerance(absolute=0.1))
    assert not same_value(1e9, 1, Tolerance(relative=1)), "relative to the answer, not the result"


@given(st.lists(st.text("ab1", min_size=1), min_size=2), st.text(" \t\r", min_size=1))
def test_each_whitespace_rule_forgives_its_own_kind_of_padding(words, padding):
    def forgiven(got):
        rules = "exact", "trailing", "any"
        return [rule for rule in rules if same_output(got, "\n".join(words), rule)]

    assert forgiven("\n".join(words) + "\n\n") == ["exact", "trailing", "any"]
    assert forgiven("".join(f"{word}{padding}\n" for word in words)) == ["trailing", "any"]
    assert forgiven(padding + "\n".join(words)) == forgiven(padding.join(words)) == ["any"]
    assert forgiven("".join(words)) == forgiven("\N{NO-BREAK SPACE}".join(words)) == []


@pytest.mark.parametrize(
    ("got", "expected", "same"),
    [
        ("area 3.1416", "area 3.14159", True),
        ("1e3 -0.0 +.5", "1000 0 0.5", True),
        ("nan", "nan", True),
        ("Area 3.14159", "area 3.14159", False),
        ("1  2", "1 2", False),
        ("1 2 3", "1 2", False),
        ("x=1.0001", "x=1", False),
        ("1_0", "10", False),
        ("\N{ARABIC-INDIC DIGIT ONE}", "1", False),
        ("1e" + "9" * 30, "1", False),
        pytest.param("1" * 2_000_000, "1", False, id="huge"),
    ],
)
def test_a_tolerance_covers_the_words_that_are_numbers(got, expected, same):
    assert same_output(got, expected, tolerance=Tolerance(absolute=1e-3)) == same


def calls(*cases, **keys):
    return ADD_CASES | {"cases": list(cases)} | keys


def runs(*cases, **keys):
    return {"type": "cases", "command": "bash run.sh", "cases": list(cases)} | keys


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("grader", "message"),
    [
        (ADD_CASES | {"command": "x"}, "either `function` or `command`"),
        (ADD_CASES | {"function": "calc.add"}, "should be like module:name"),
        (ADD_CASES | {"function": "calc.py:add"}, "write 'calc:add' for 'calc.py:add'"),
        (ADD_CASES | {"function": "src/kit/calc.py:add"}, "write 'kit.calc:add'"),
        (runs({"args": ["a"], "expect": ""}, command="echo; # c"), "`args` cannot follow ';'"),
        (runs({"args": ["a"], "expect": ""}, command="if a; then b; fi"), "cannot follow 'fi'"),
        (ADD_CASES | {"whitespace": "any"}, "`whitespace` does not apply to a function"),
        (ADD_CASES | {"tolerance": -1}, "tolerance.absolute: should be greater than or equal"),
        (ADD_CASES | {"tolerance": math.nan}, "tolerance.absolute: should be a finite number"),
        (ADD_CASES | {"tolerance": True}, "tolerance: should be a table"),
        (ADD_CASES | {"tolerance": {"abs": 1}}, "tolerance.abs: unknown key"),
        (ADD_CASES | {"helpers": ["prob.py"]}, "file 'prob.py'; did you mean 'probe.py'?"),
        (ADD_CASES | {"helpers": ["../solution/calc.py"]}, "helpers: tests/ has no regular file"),
        (ADD_CASES | {"helpers": ["link.py"]}, "tests/ has no regular file 'link.py'"),
        (calls({"expected": 1}), "cases[0].expected: unknown key; did you mean 'expect'?"),
        (calls({"args": [1]}), "cases[0]: give either `expect` or `raises`"),
        (calls({"expect": None, "raises": "E"}), "cases[0]: give either `expect` or `raises`"),
        (calls({"raises": "json.JSONDecodeError"}), "raises: should be a class's name without"),
        (calls({"expect": 1, "message": "x"}), "message does not apply to a case without"),
        (calls({"raises": "E", "tolerance": 1}), "tolerance does not apply to a case with"),
        (calls({"expect": 1, "stdin": ""}), "cases[0].stdin does not apply to a function"),
        (calls(*[{"name": "a", "expect": 1}] * 2), "cases[1].name: another case is named 'a'"),
        (calls({"expect": [math.nan]}), "finite number"),
        (calls({"expect": 10**5000}), "an integer has over 4300 digits"),
        (calls({"expect": nested(220)}), "cannot be read back as JSON: recursion limit"),
        (calls(*[{"expect": "x" * 3000}] * 1000), "the answers are over 1 MiB"),
        (calls(*[{"args": ["x" * 3000], "expect": 1}] * 2000), "the inputs are over 4 MiB"),
        (runs({"expect": ""}, command=" "), "`command` should be a shell command"),
        (runs({"stdin": "x"}), "cases[0]: give `expect`, `exit_code` or both"),
        (runs({"expect": 2}), "`args` and `expect` are strings"),
        (runs({"raises": "E"}), "cases[0].raises does not apply to a command"),
        (runs({"args": ["\0"], "expect": ""}), "cannot hold a NUL"),
        (runs({"args": ["x" * 20_000], "expect": ""}), "`args` are over 20000 bytes"),
    ],
)
def test_a_bad_key_is_refused_by_name(grader, message):
    tests = {"probe.py": "", "link.py": {"kind": "symlink", "data": "probe.py"}}
    with pytest.raises(InputError) as refusal:
        graders_of(add_task(grader, tests=tests))
    assert str(refusal.value).startswith("graders[0]") and message in str(refusal.value)


@pytest.mark.heavy
def test_a_missing_helper_stops_the_run_with_the_file_and_the_key(tmp_path):
    settings = '[[graders]]\ntype = "cases"\ncommand = "true"\nhelpers = ["probe.py"]\n'
    folder = add_task_folder(tmp_path / "add", settings + "cases = [{ exit_code = 0 }]")
    result = envfarm("run", "--tasks", folder, "--policy", "noop", cwd=tmp_path)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "task.toml: graders[0]: helpers: tests/ has no" in " ".join(result.stderr.split())


def values(result):
    return [check.value for check in result.checks]


def forging(line):
    """Writes to the runner's own channel, as a hostile submission can."""
    return f"import os\nopen(3, 'wb').write({line} + b'\\n')\nos._exit(0)"


ALWAYS_EQUAL = "class Any(int):\n    __eq__ = lambda *_: True\nadd = lambda a, b: Any()\n"
EVALUATES = "import os, time\nadd = lambda code: eval(code)"
STRAY_THREAD = "import threading, time\nthreading.Thread(target=time.sleep, args=[999]).start()"


@vm
@pytest.mark.parametrize(
    ("code", "value", "reason"),
    [
        (FIXED + "print('noise' * 1_000_000)", 1, "all 1 cases passed"),
        (FIXED + STRAY_THREAD, 1, "all 1 cases passed"),
        (BUGGY, 0, "cases[0]: got -1, expected 5"),
        (ALWAYS_EQUAL, 0, "got 0, expected 5"),
        ("add = lambda a, b: {5}", 0, "not JSON serializable"),
        ("add = lambda a, b: 1 / 0", 0, "raised ZeroDivisionError: division by zero"),
        ("add = lambda a, b: 10**4000", 0, "got 1000"),
        ("add = lambda a, b: 'x' * 5_000_000", 0, "the results are over 2 MiB"),
        ("def add(", 0, "loading calc:add raised SyntaxError"),
        ("import os; os._exit(7)", 0, "gave no result, and exited with 7"),
        (None, 0, "raised ModuleNotFoundError"),
        (forging("b'{\"value\": NaN}'"), 0, "got nan"),
        (forging("b'{\"value\": 1e999}'"), 0, "got inf"),
        (forging("b'{\"value\": %s}' % (b'9' * 500_000)"), 0, "can be read"),
        (forging("b'{\"value\": ' + b'[' * 500_000"), 0, "can be read"),
        (forging('b\'{"value": "\\\\ud800"}\''), 0, "can be read"),
        (forging('b\'{"value": 5, "raised": ["E"]}\''), 0, "raised E"),
        (forging('b\'{"failed": ""}\''), 0, "failed"),
        (forging("b'\\xff'"), 0, "can be read"),
    ],
)
async def test_a_function_is_judged_by_its_plain_result(sandboxes, code, value, reason):
    result = await score(sandboxes, ADD_CASES | {"tolerance": 0.01}, {"calc.py": code})
    assert result.value == value and reason in result.reason
    assert len(result.model_dump_json()) < 2000


@vm
@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ("[*range(400), -1, *range(401, 500)]", "at ['rows'][400], got -1, expected 400"),
        ("[*range(499)]", "at ['rows'], got 499 items, expected 500"),
        ("None", "at ['rows'], got None, expected [0, 1, 2,"),
    ],
)
async def test_a_long_answer_is_shown_from_its_first_wrong_part(sandboxes, rows, reason):
    grader = calls({"args": [f"dict(rows={rows})"], "expect": {"rows": [*range(500)]}})
    assert reason in (await score(sandboxes, grader, {"calc.py": EVALUATES})).reason


@vm
async def test_keywords_and_nulls_reach_the_function(sandboxes):
    case = '{"args": [null], "kwargs": {"b": {"k": true}}, "expect": [null, {"k": true}]}'
    assert (
        await score(sandboxes, calls(case), {"calc.py": "add = lambda a, b: (a, b)"})
    ).value == 1


@vm
async def test_a_cases_tolerance_replaces_the_graders(sandboxes):
    case = {"args": [0.1, 0.2], "expect": 0.3}
    loose = {"args": [1, 2], "expect": 3.2, "tolerance": {"relative": 0.1}}
    grader = calls(case, case | {"tolerance": 0}, loose, tolerance=1e-9)
    result = await score(sandboxes, grader, {"calc.py": FIXED})
    assert (result.value, values(result)) == (0, [1, 0, 1])


@vm
@pytest.mark.parametrize(
    ("code", "keys", "value", "reason"),
    [
        ("def add(): raise ValueError('too big')", {"message": "big"}, 1, "passed"),
        ("def add(): b'\\xff'.decode()", {}, 1, "passed"),
        ("def add(): raise ValueError('\\ud800')", {}, 1, "passed"),
        ("class E(ValueError): __str__ = None\ndef add(): raise E", {}, 1, "passed"),
        ("def add(): open('absent')", {"raises": "IOError"}, 1, "passed"),
        ("def add(): raise SystemExit(2)", {"raises": "SystemExit"}, 1, "passed"),
        ("def add(): raise ValueError('no')", {"message": "big"}, 0, "a message with 'big'"),
        ("def add(): raise Exception('ValueError')", {}, 0, "expected ValueError"),
        ("def add(): pass", {}, 0, "got None, expected it to raise ValueError"),
        ("def add(): return float('nan')", {}, 0, "writing the result as JSON"),
        ("raise ValueError", {}, 0, "loading calc:add raised ValueError"),
        ("", {"raises": "AttributeError"}, 0, "loading calc:add"),
        ("add = None", {"raises": "TypeError"}, 0, "add is not callable"),
    ],
)
async def test_only_the_call_itself_counts_as_raising(sandboxes, code, keys, value, reason):
    result = await score(sandboxes, calls({"raises": "ValueError"} | keys), {"calc.py": code})
    assert result.value == value and reason in result.reason


def expressions(*codes, **keys):
    return calls(*({"args": [code], "expect": 1} for code in codes), **keys)


@vm
async def test_partial_credit_is_the_share_of_cases_and_each_has_a_check(sandboxes):
    grader = expressions("1", "2", "1", "1", partial=True)
    grader["cases"][1]["name"] = "two"
    result = await score(sandboxes, grader, {"calc.py": EVALUATES})
    assert (result.value, result.reason) == (0.75, "3 of 4 cases passed; two: got 2, expected 1")
    assert [(check.name, check.value, check.reason) for check in result.checks[:2]] == [
        ("cases[0]", 1, ""),
        ("two", 0, "got 2, expected 1"),
    ]


@vm
@pytest.mark.parametrize("fatal", ["os._exit(0)", "'x' * 3_000_000"])
async def test_partial_credit_goes_on_after_two_breakdowns_and_not_three(sandboxes, fatal):
    grader = expressions(*["1", fatal] * 3, "1", partial=True)
    result = await score(sandboxes, grader, {"calc.py": EVALUATES})
    assert values(result) == [1, 0, 1, 0, 1, 0, 0] and result.checks[-1].reason == "not run"


@vm
async def test_thousands_of_failures_make_a_small_score(sandboxes):
    result = await score(sandboxes, expressions(*["'x' * 400"] * 3000), {"calc.py": EVALUATES})
    assert len(result.checks) == 3000 and len(result.model_dump_json()) < 200_000


@vm
@pytest.mark.parametrize(("partial", "tried"), [(False, 1), (True, 3)])
@pytest.mark.parametrize("kind", [calls, runs])
async def test_a_hang_costs_a_few_timeouts_however_many_cases(sandboxes, kind, partial, tried):
    grader = kind(*[{"expect": ""}] * 50, partial=partial, timeout=0.3)
    hangs = {"calc.py": "import time\ntime.sleep(999)", "run.sh": "sleep 999"}
    result = await score(sandboxes, grader, hangs)
    assert (result.value, result.timed_out) == (0, True)
    reasons = [check.reason for check in result.checks]
    assert reasons == ["timed out after 0.3 s"] * tried + ["not run"] * (50 - tried)


ECHO = {"args": ["a $b"], "stdin": "!", "expect": "a $b!", "exit_code": 3}
CRLF = r"printf '1 \r\n2\r\n'"
COUNT = "".join(f"{number}\n" for number in range(1, 501))


@vm
@pytest.mark.parametrize(
    ("script", "grader", "value", "reason"),
    [
        ('echo "$1$(cat)"; exit 3', runs(ECHO), 1, "passed"),
        ("echo no; exit 3", runs(ECHO), 0, "got 'no', expected 'a $b!'"),
        ('echo "$1$(cat)"; echo why >&2', runs(ECHO), 0, "exit code 0, expected 3\nwhy"),
        ("echo anything; exit 2", runs({"exit_code": 2}), 1, "passed"),
        ("echo anything; exit 2", runs({"exit_code": 2, "expect": ""}), 0, "got 'anything'"),
        ("echo usage: x >&2", runs({"exit_code": 0, "message": "usage"}), 1, "passed"),
        ("echo usage: x", runs({"exit_code": 0, "message": "usage"}), 0, "'usage' on stderr"),
        (CRLF, runs({"expect": "1\n2"}), 0, "only the white space differs"),
        (CRLF, runs({"expect": "1\n2"}, whitespace="trailing"), 1, "passed"),
        (CRLF, runs({"expect": "1.01 2"}, whitespace="any", tolerance=0.1), 1, "passed"),
        ("echo 1", runs({"expect": "1.01", "tolerance": 0}, tolerance=0.1), 0, "got '1'"),
        ("seq 500 | sed s/400/x/", runs({"expect": COUNT}), 0, r"in line 400, got 'x\n401"),
        (r"printf '\xff'", runs({"expect": "x"}), 0, "got '\ufffd'"),
        ("echo 1; rm -r /workspace", runs(*[{"expect": "1"}] * 2), 0, "cases[1]"),
    ],
)
async def test_a_program_is_judged_by_its_output_and_exit_code(
    sandboxes, script, grader, value, reason
):
    result = await score(sandboxes, grader, {"run.sh": script})
    assert result.value == value and reason in result.reason


@vm
@pytest.mark.parametrize(("partial", "expected"), [(False, [1, 0, 0]), (True, [1, 0, 1])])
async def test_a_program_runs_past_a_failure_only_for_partial_credit(sandboxes, partial, expected):
    grader = runs(*({"args": [word], "expect": "a"} for word in "aba"), partial=partial)
    result = await score(sandboxes, grader, {"run.sh": "echo $1"})
    assert (result.value, values(result)) == (2 / 3 * partial, expected)


@vm
async def test_a_flood_of_output_ends_the_grading(sandboxes):
    grader = runs(*[{"expect": "1 2"}] * 500, partial=True, whitespace="trailing", tolerance=0.1)
    result = await score(sandboxes, grader, {"run.sh": "yes 1 | head -c 3000000"})
    assert result.value == 0 and "over 8 MiB" in result.checks[3].reason
    assert result.checks[6].reason == "not run"


PROBE = """import os, calc
def run():
    return [calc.add(2, 3), open("/tests/data/a.txt").read(), sorted(os.listdir("/tests"))]
if __name__ == "__main__":
    print(run())
"""
SEEN = [5, "A", ["data", "probe.py"]]


@vm
@pytest.mark.parametrize(
    "grader",
    [
        calls({"expect": SEEN}, function="probe:run"),
        runs({"expect": str(SEEN)}, command="python3 /tests/probe.py"),
        runs({"expect": "A"}, command="cat /tests/data/a.txt"),
    ],
)
async def test_helpers_alone_enter_the_vm_and_come_before_the_workspace(farm, grader):
    tests = {"probe.py": PROBE, "data/a.txt": "A", "test_calc.py": ""}
    submission = {"calc.py": FIXED, "probe.py": "raise SystemExit('shadowed')"}
    grader = grader | {"helpers": ["probe.py", "data/a.txt"]}
    result = await score(farm, grader, submission, tests=tests)
    assert result.value == 1, result.reason


@vm
@pytest.mark.parametrize(
    "grader",
    [
        calls(
            {"name": "SECRET", "args": ["QUESTION"], "expect": "SECRET"},
            {"raises": "SECRET", "message": "SECRET"},
        ),
        runs({"name": "SECRET", "args": ["QUESTION"], "expect": "SECRET", "message": "SECRET"}),
    ],
)
async def test_answers_and_hidden_tests_never_enter_the_vm(farm, monkeypatch, grader):
    sent, send = bytearray(), Link._send

    async def spy(link, header, payload=b""):
        sent.extend(repr(header).encode() + payload)
        return await send(link, header, payload)

    monkeypatch.setattr(Link, "_send", spy)
    tests = {"test_a.py": "SECRET", "probe.py": "HELPER"}
    await score(farm, grader | {"helpers": ["probe.py"]}, {}, tests=tests)
    assert b"QUESTION" in sent and b"HELPER" in sent and b"SECRET" not in sent


@vm
@pytest.mark.parametrize(
    ("command", "args", "expect"),
    [
        ("cat <<'EOF'\nit's # a\nEOF\n", [], "it's # a"),
        ("bash -s <<-EOF # it's\n\techo \\$1 '#'\n\tEOF\n# end", ["b"], "b #"),
        ("echo a # it's", ["b"], "a b"),
        ("# it's\necho 'a # ' \"#\" \\# $# a#\n", ["b"], "a #  # # 0 a# b"),
        ("n=$((1 << 2))\necho $n <<< x", ["b"], "4 b"),
    ],
)
async def test_args_follow_the_commands_last_word(sandboxes, command, args, expect):
    result = await score(sandboxes, runs({"args": args, "expect": expect}, command=command), {})
    assert result.value == 1, result.reason


@vm
@pytest.mark.parametrize(
    "grader",
    [
        calls({"args": [2, 3], "expect": 5}, function="kit:add"),
        calls({"args": [2, 3], "expect": 5}, function="colorsys:add"),
        runs({"expect": "5"}, command="python3 /tests/probe.py", helpers=["probe.py"]),
    ],
)
async def test_a_src_layout_is_importable(sandboxes, grader):
    files = {"src/kit/__init__.py": FIXED, "src/colorsys.py": FIXED}
    tests = {"probe.py": "import kit; print(kit.add(2, 3))"}
    assert (await score(sandboxes, grader, files, tests=tests)).value == 1


@vm
async def test_src_shadows_only_what_the_task_names(sandboxes):
    files = {"calc.py": "import colorsys\nfrom bisect import add", "src/colorsys.py": "1 / 0"}
    result = await score(sandboxes, ADD_CASES, files, workspace={"src/bisect.py": FIXED})
    assert result.value == 1, result.reason
