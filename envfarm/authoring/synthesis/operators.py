"""The slips that can be planted. Each operator offers wrong versions of one node."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import libcst as cst
import libcst.matchers as m

Operator = Callable[[Any], Iterator[cst.CSTNode]]
OPERATORS: dict[str, tuple[Any, Operator]] = {}


def _both_ways(*pairs: tuple[Any, Any]) -> dict[Any, Any]:
    return dict(pairs) | {second: first for first, second in pairs}


_BOUNDARIES = _both_ways((cst.LessThan, cst.LessThanEqual), (cst.GreaterThan, cst.GreaterThanEqual))
_OPPOSITES = _both_ways(
    (cst.Equal, cst.NotEqual),
    (cst.LessThan, cst.GreaterThan),
    (cst.LessThanEqual, cst.GreaterThanEqual),
    (cst.In, cst.NotIn),
    (cst.Is, cst.IsNot),
)
_ARITHMETIC = {cst.Divide: cst.FloorDivide, cst.Power: cst.Multiply} | _both_ways(
    (cst.Add, cst.Subtract),
    (cst.Multiply, cst.FloorDivide),
    (cst.BitAnd, cst.BitOr),
    (cst.LeftShift, cst.RightShift),
    (cst.AddAssign, cst.SubtractAssign),
    (cst.MultiplyAssign, cst.DivideAssign),
)
_CONNECTIVES = _both_ways((cst.And, cst.Or))
_TRUTHS = _both_ways(("True", "False"))
_BUILTINS = _both_ways(("min", "max"), ("any", "all")) | {"sorted": "list", "reversed": "iter"}
_METHODS = {"strip": "rstrip", "extend": "append", "setdefault": "get"} | _both_ways(
    ("startswith", "endswith"),
    ("lstrip", "rstrip"),
    ("lower", "upper"),
    ("split", "rsplit"),
    ("find", "rfind"),
    ("partition", "rpartition"),
    ("keys", "values"),
    ("ljust", "rjust"),
)
_EFFECT = m.Expr(m.Call() | m.Await()) | m.AugAssign() | m.Del()
_STORE = m.Assign(targets=[m.AssignTarget(m.Attribute() | m.Subscript())])


def _on(kind: Any) -> Callable[[Operator], Operator]:
    def register(operator: Operator) -> Operator:
        OPERATORS[operator.__name__.strip("_").replace("_", "-")] = kind, operator
        return operator

    return register


def _swapped(node: Any, swaps: dict[Any, Any]) -> Iterator[cst.CSTNode]:
    if other := swaps.get(type(node.operator)):
        spaces = {
            key: getattr(node.operator, key) for key in ("whitespace_before", "whitespace_after")
        }
        yield node.with_changes(operator=other(**spaces))


@_on(cst.ComparisonTarget)
def _boundary(node: cst.ComparisonTarget) -> Iterator[cst.CSTNode]:
    return _swapped(node, _BOUNDARIES)


@_on(cst.ComparisonTarget)
def _comparison(node: cst.ComparisonTarget) -> Iterator[cst.CSTNode]:
    return _swapped(node, _OPPOSITES)


@_on(cst.BinaryOperation | cst.AugAssign)
def _arithmetic(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    return _swapped(node, _ARITHMETIC)


@_on(cst.BooleanOperation)
def _and_or(node: cst.BooleanOperation) -> Iterator[cst.CSTNode]:
    return _swapped(node, _CONNECTIVES)


@_on(cst.BooleanOperation | cst.BinaryOperation)
def _drop_operand(node: cst.BooleanOperation | cst.BinaryOperation) -> Iterator[cst.CSTNode]:
    for side in (node.left, node.right):
        yield side.with_changes(lpar=node.lpar or side.lpar, rpar=node.rpar or side.rpar)


@_on(cst.BinaryOperation)
def _swap_operands(node: cst.BinaryOperation) -> Iterator[cst.CSTNode]:
    yield node.with_changes(left=node.right, right=node.left)


@_on(cst.UnaryOperation)
def _drop_negation(node: cst.UnaryOperation) -> Iterator[cst.CSTNode]:
    inner = node.expression
    yield inner.with_changes(lpar=node.lpar or inner.lpar, rpar=node.rpar or inner.rpar)


@_on(cst.Integer)
def _off_by_one(node: cst.Integer) -> Iterator[cst.CSTNode]:
    if node.value.isdigit():
        yield from (
            cst.Integer(str(n)) for n in (int(node.value) + 1, int(node.value) - 1) if n >= 0
        )


@_on(cst.Name)
def _true_false(node: cst.Name) -> Iterator[cst.CSTNode]:
    if node.value in _TRUTHS:
        yield node.with_changes(value=_TRUTHS[node.value])


@_on(cst.Call)
def _wrong_call(node: cst.Call) -> Iterator[cst.CSTNode]:
    function = node.func
    if isinstance(function, cst.Name) and function.value in _BUILTINS:
        yield node.with_changes(func=cst.Name(_BUILTINS[function.value]))
    if isinstance(function, cst.Attribute) and function.attr.value in _METHODS:
        yield node.with_deep_changes(function.attr, value=_METHODS[function.attr.value])


@_on(cst.Call)
def _swap_arguments(node: cst.Call) -> Iterator[cst.CSTNode]:
    plain = [arg for arg in node.args[:2] if not arg.keyword and not arg.star]
    if len(plain) == 2 and not m.matches(node.func, m.Name("isinstance") | m.Name("super")):
        swapped = [a.with_changes(value=b.value) for a, b in zip(plain, plain[::-1], strict=True)]
        yield node.with_changes(args=[*swapped, *node.args[2:]])


@_on(cst.Call)
def _drop_argument(node: cst.Call) -> Iterator[cst.CSTNode]:
    if len(node.args) > 1 and ((last := node.args[-1]).keyword or last.star):
        end = node.args[-2].with_changes(
            comma=last.comma, whitespace_after_arg=last.whitespace_after_arg
        )
        yield node.with_changes(args=[*node.args[:-2], end])


@_on(cst.Return | cst.Assign)
def _drop_call(node: cst.Return | cst.Assign) -> Iterator[cst.CSTNode]:
    """Forgets a conversion, as in `return list(items)`."""
    match node.value:
        case cst.Call(
            args=[cst.Arg(value=cst.Name() | cst.Call() as inner, star="", keyword=None)]
        ):
            yield node.with_changes(value=inner)


@_on(cst.If | cst.IfExp)
def _swap_branches(node: cst.If | cst.IfExp) -> Iterator[cst.CSTNode]:
    if isinstance(node, cst.IfExp):
        yield node.with_changes(body=node.orelse, orelse=node.body)
    elif isinstance(node.orelse, cst.Else):
        yield node.with_changes(
            body=node.orelse.body, orelse=node.orelse.with_changes(body=node.body)
        )


@_on(cst.Break | cst.Continue)
def _break_continue(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    yield cst.Continue() if isinstance(node, cst.Break) else cst.Break()


@_on(cst.CompFor)
def _drop_filter(node: cst.CompFor) -> Iterator[cst.CSTNode]:
    if node.ifs:
        yield node.with_changes(ifs=node.ifs[:-1])


@_on(cst.Slice)
def _drop_bound(node: cst.Slice) -> Iterator[cst.CSTNode]:
    yield from (
        node.with_changes(**{end: None}) for end in ("lower", "upper") if getattr(node, end)
    )


@_on(cst.IndentedBlock)
def _drop_statement(node: cst.IndentedBlock) -> Iterator[cst.CSTNode]:
    return _without(node, m.SimpleStatementLine([_EFFECT | _STORE]))


@_on(cst.IndentedBlock)
def _drop_case(node: cst.IndentedBlock) -> Iterator[cst.CSTNode]:
    """Forgets a guard or a special case."""
    return _without(node, m.If(orelse=None))


def _without(block: cst.IndentedBlock, kind: m.BaseMatcherNode) -> Iterator[cst.CSTNode]:
    body: Sequence[cst.BaseStatement] = block.body
    for index, statement in enumerate(body if len(body) > 1 else ()):
        if m.matches(statement, kind):
            yield block.with_changes(body=[*body[:index], *body[index + 1 :]])
