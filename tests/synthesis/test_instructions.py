"""Instructions show symptoms, and neither they nor a model's version give the fix away."""

from contextlib import aclosing

import pytest

from envfarm.authoring.synthesis.assembly import intact_task
from envfarm.authoring.synthesis.editing import deleted
from envfarm.authoring.synthesis.examples import example_of
from envfarm.authoring.synthesis.instructions import Author, choose_examples, write_instruction
from envfarm.authoring.synthesis.lab import Failure, Lab
from envfarm.authoring.synthesis.project import Project
from envfarm.authoring.synthesis.reverting import reverted
from envfarm.files import File
from judge.llama_server import MODEL
from judge.mock_server import completion, failure, judge_models, prompt_of, serving
from support import write_files
from synthesis.sample import FIX_SUBJECT, make_checkout

FIXED_LINE = "return max(low, min(value, high))"
GOOD = "# clamp ignores its upper limit\n\n`clamp(50, 0, 10)` gives 50, and I expected 10."


def clamp_failure(message="assert 50 == 10\n +  where 50 = max(low, value)"):
    values = {"value": "50", "expected": "10"}
    place = {"path": "tests/test_numbers.py", "line": 11}
    return Failure(type="AssertionError", message=message, values=values, **place)


class Credulous:
    async def replay(self, examples, files, wanted):
        return list(range(len(examples)))[:wanted]


async def instruction_for(project, candidate, failure, model):
    examples = await choose_examples(project, candidate, [failure], Credulous())
    return await write_instruction(project, candidate, examples, model)


@pytest.fixture(scope="module")
def bug(tmp_path_factory):
    project = Project.read(make_checkout(tmp_path_factory.mktemp("repo")))
    return project, next(reverted(project)).make()


async def test_a_bug_report_has_an_example_and_its_outcome_and_no_more(bug):
    text, author = await instruction_for(*bug, clamp_failure(), None)
    assert "value = 50\nexpected = 10\n" in text
    assert "AssertionError: assert 50 == 10\n```" in text
    assert not any(word in text for word in ("max(", "min(", "test_clamp", "test_numbers"))
    assert author is Author.TEMPLATE


async def test_an_error_that_quotes_the_faulty_line_is_not_shown(bug):
    text, _ = await instruction_for(*bug, clamp_failure("in max(low, value)"), None)
    assert "max(" not in text
    assert "`odds.numbers.clamp`" in text


def test_an_example_has_the_steps_that_it_needs_and_no_other_check():
    source = """class Checks(Base):
    def test_it(self):
        stack = self.Kind()
        other = Stack()
        stack.push(1); stack.push(2)
        self.assertEqual(len(stack), 2)
        self.assertEqual(stack.pop(), 2)
        self.assertEqual(stack.pop(), 1)
        self.assertFalse(stack)
"""
    failed = Failure(type="IndexError", path="t.py", line=8, aliases={"Kind": "Stack"})
    failed.homes = {"Stack": "piles"}
    example = example_of(failed, {"t.py": File(data=source)})
    steps = ["stack = Stack()", "stack.push(1)", "stack.push(2)", "stack.pop()"]
    assert example.code.splitlines() == [*steps, "assert stack.pop() == 1"]
    assert (example.outcome, example.imports) == ("IndexError", "from piles import Stack")


STATEFUL = {
    "store/__init__.py": "KEPT = {}\ndef put(key, n): KEPT[key] = n\n"
    "def twice(key): return 2 * KEPT.get(key, 0)\ndef more(n): return twice(n) + n + 100\n",
    "store/tests/helpers.py": "from store import twice as run\n",
    "store/tests/test_it.py": """from .. import more, put, twice
from .helpers import run
def test_after_a_call():
    put("a", 4)
    assert twice("a") == 8
def test_by_a_helper():
    assert run("b") == 0
def test_alone():
    assert more(5) == 105
""",
}


@pytest.mark.vm
async def test_only_an_example_that_holds_when_it_is_run_alone_is_called_whole(sandboxes, tmp_path):
    project = Project.read(write_files(tmp_path, STATEFUL))
    [twice] = (f for f in project.functions["store/__init__.py"] if f.name == "twice")
    candidate = next(iter(deleted(twice, project.workspace[twice.path].data))).make()
    failures = [
        Failure(type="NotImplementedError", path="store/tests/test_it.py", line=line)
        for line in (5, 7, 9)
    ]
    lab = Lab(sandboxes, project, intact_task(project, ["python"], tmp_path / "-"))
    async with aclosing(lab):
        [whole] = await choose_examples(project, candidate, failures, lab)
        partial = await choose_examples(project, candidate, failures[:1], lab)
    assert whole.is_whole and whole.program == "from store import more\n\nassert more(5) == 105"
    text, _ = await write_instruction(project, candidate, partial, None)
    assert "After set-up that is not shown here" in text and "This should work" not in text


def test_a_check_with_no_message_shows_what_it_got():
    source = "def test_it():\n    expected = 4\n    got = twice(2)\n    same(expected, got)\n"
    variables = {"expected": "4", "got": "5"}
    failed = Failure(type="AssertionError", path="t.py", line=4, variables=variables)
    assert example_of(failed, {"t.py": File(data=source)}).outcome == "AssertionError\ngot is 5"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"<think>{FIXED_LINE}</think>{GOOD}", Author.MODEL),
        (f"{GOOD} It should be `max( low, min(value,high) )`.", Author.AFTER_LEAK),
        (f"{GOOD} Look at `max(low, value)`.", Author.AFTER_LEAK),
        (f"{GOOD}\n```diff\n-a\n+b\n```", Author.AFTER_LEAK),
        (f"{GOOD} {FIX_SUBJECT.lower()}", Author.AFTER_LEAK),
        ("I am sorry, but I cannot help with this request today.", Author.AFTER_FAILURE),
        (None, Author.AFTER_FAILURE),
    ],
)
async def test_a_models_text_is_used_unless_it_leaks_or_fails(bug, monkeypatch, reply, expected):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    plain, _ = await instruction_for(*bug, clamp_failure(), None)
    async with serving() as server, judge_models(base_url=server.url, retries=0) as models:
        server.script = [completion(reply) if reply else failure(500)]
        text, author = await instruction_for(*bug, clamp_failure(), models.get("judge"))
    assert author is expected
    assert text.startswith(GOOD) if expected is Author.MODEL else text == plain
    assert "max(" not in prompt_of(server.requests[0])


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_a_real_model_writes_an_instruction(bug):
    plain, _ = await instruction_for(*bug, clamp_failure(), None)
    async with judge_models(f"hf:{MODEL}", threads=1, max_tokens=300) as models:
        text, author = await instruction_for(*bug, clamp_failure(), models.get("judge"))
        assert models.usage()["judge"]["completion_tokens"] > 0
    print(author, text, sep="\n")
    assert (text != plain) == (author is Author.MODEL)
    assert "min(value, high)" not in text
