"""Turns a failed test into the few lines that a user would put in a bug report."""

import ast
import re
from dataclasses import dataclass

from envfarm.authoring.parsing import parse
from envfarm.authoring.synthesis.functions import Definition
from envfarm.authoring.synthesis.lab import Failure
from envfarm.files import Tree

_MOST_LINES = 14
_MOST_CHARS = 900
_MESSAGE_CHARS = 300
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_CHECK = re.compile(r"assert(?!Raises|Warns)|self\.assert(?!Raises|Warns)")
_PLAIN_CHECKS = {
    "assertEqual": "{} == {}",
    "assertNotEqual": "{} != {}",
    "assertIs": "{} is {}",
    "assertIsNot": "{} is not {}",
    "assertIn": "{} in {}",
    "assertNotIn": "{} not in {}",
    "assertIsNone": "{} is None",
    "assertTrue": "{}",
    "assertFalse": "not ({})",
}


@dataclass(frozen=True)
class Example:
    code: str
    outcome: str
    error: str
    imports: str
    is_whole: bool = False
    """It was run alone after its imports: it passed on the correct code, and failed as said."""

    @property
    def program(self) -> str:
        return f"{self.imports}\n\n{self.code}".lstrip()


def example_of(failure: Failure, tests: Tree, package: str = "") -> Example | None:
    """The statement that failed, after the earlier ones that it needs, less their checks."""
    module = parse(tests[failure.path].data) if failure.path in tests else None
    definitions = (n for n in ast.walk(module) if isinstance(n, Definition)) if module else ()
    test = next((node for node in definitions if _holds(node, failure.line)), None)
    reached = [s for s in test.body if s.lineno <= failure.line] if test else []
    if not (module and test and reached):
        return None
    steps = _needed(reached[:-1], reached[-1])
    steps = _needed([s for s in module.body if _is_short_setup(s)], *steps)
    used = {name for step in steps for name in _names(step)}
    lines = [f"{name} = {value}" for name, value in failure.values.items() if name in used]
    code = "\n".join([*lines, *map(_spelled, steps)])
    code = re.sub(r"\bself\.(\w+)", lambda match: failure.aliases.get(match[1], match[0]), code)
    code = code.replace("self.assertRaises(", "pytest.raises(")
    if code.count("\n") >= _MOST_LINES or len(code) > _MOST_CHARS:
        return None
    words = set(re.findall(r"(?<![\w.])\w+", code))
    imports = [line for s in (*module.body, *reached) for line in _imports(s, words, package)]
    imports += [f"from {home} import {n}" for n, home in failure.homes.items() if n in words]
    imports += ["import pytest"] if "pytest" in words else []
    outcome = _outcome(failure, reached[-1])
    return Example(_ADDRESS.sub("", code), outcome, failure.type, "\n".join(dict.fromkeys(imports)))


def _imports(statement: ast.stmt, words: set[str], package: str) -> list[str]:
    """A line for each name that it binds and the example has."""
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        return []
    start = "import"
    if isinstance(statement, ast.ImportFrom):
        above = package.rsplit(".", statement.level - 1)[:1] if statement.level else []
        start = f"from {'.'.join(filter(None, [*above, statement.module]))} import"
    bound = {(name.asname or name.name).partition(".")[0]: name for name in statement.names}
    return [f"{start} {ast.unparse(bound[name])}" for name in bound if name in {"*", *words}]


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _is_short_setup(node: ast.stmt) -> bool:
    is_setup = isinstance(node, ast.Assign | Definition | ast.ClassDef)
    return is_setup and (node.end_lineno or 0) - node.lineno < 5


def _needed(earlier: list[ast.stmt], *steps: ast.stmt) -> list[ast.stmt]:
    """A statement is needed if it binds a name that a later one uses, or may change its value."""
    local = {name for statement in earlier for name in _bound(statement)}
    kept, wanted = list(steps), {name for step in steps for name in _names(step)}
    for statement in reversed(earlier):
        if (_bound(statement) | _changed(statement)) & wanted & local:
            kept.insert(0, _without_check(statement))
            wanted = (wanted - _bound(statement)) | _names(statement)
    return kept


def _names(node: ast.AST) -> set[str]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, Definition | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.AugAssign):
        return set()
    names = (each for each in ast.walk(statement) if isinstance(each, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _changed(statement: ast.stmt) -> set[str]:
    if isinstance(statement, Definition | ast.ClassDef):
        return set()
    if not _CHECK.match(ast.unparse(statement)):
        return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return {name for call in _calls_on_locals(statement) for name in _names(call)}


def _calls_on_locals(check: ast.stmt) -> list[ast.Call]:
    """As `stack.pop()` is in `assert stack.pop() == 1`."""
    calls = (node for node in ast.walk(check) if isinstance(node, ast.Call))
    return [call for call in calls if re.match(r"next\(|(?!self\.)\w+\.", ast.unparse(call))]


def _without_check(statement: ast.stmt) -> ast.stmt:
    calls = _calls_on_locals(statement) if _CHECK.match(ast.unparse(statement)) else []
    return ast.Expr(calls[0]) if calls else statement


def _spelled(statement: ast.stmt) -> str:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr=name), args, [])) if name in _PLAIN_CHECKS:
            if len(args) == _PLAIN_CHECKS[name].count("{}"):
                return "assert " + _PLAIN_CHECKS[name].format(*map(ast.unparse, args))
    return ast.unparse(statement)


def _outcome(failure: Failure, check: ast.stmt) -> str:
    """A check in a helper may fail with no message. Then the values that it was given are shown."""
    kind = re.sub(r"\W", "", failure.type)[:80]
    if message := _first_line(failure.message):
        return f"{kind}: {message}"
    names = sorted(_names(check) & failure.variables.keys() - failure.values.keys())
    got = [name for name in names if "expect" not in name.lower()][:2]
    return "\n".join([kind, *(f"{n} is {_first_line(failure.variables[n])}" for n in got)])


def _first_line(text: str) -> str:
    """Those after it may quote source."""
    line = _ADDRESS.sub("", text.strip().partition("\n")[0])
    line = "".join(char for char in line if char.isprintable())
    return line if len(line) <= _MESSAGE_CHARS else f"{line[:_MESSAGE_CHARS]}..."
