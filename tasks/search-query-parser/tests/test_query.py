import pytest
from matching import matches
from query import QueryError, parse

A, B, C = (("term", word) for word in "abc")

TREES = {
    " a ": A,
    "a\tb\nc": ("and", A, B, C),
    "a AND b c": ("and", A, B, C),
    "a OR b OR c": ("or", A, B, C),
    "a OR b c": ("or", A, ("and", B, C)),
    "a AND b OR c": ("or", ("and", A, B), C),
    "NOT a b": ("and", ("not", A), B),
    "a NOT NOT b": ("and", A, ("not", ("not", B))),
    "NOT(a OR b)c": ("and", ("not", ("or", A, B)), C),
    "(a b) c": ("and", ("and", A, B), C),
    "a OR (b OR c)": ("or", A, ("or", B, C)),
    "((a))": A,
    "a or b": ("and", A, ("term", "or"), B),
    "ORDER NOT-x": ("and", ("term", "ORDER"), ("term", "NOT-x")),
    '"OR" ")"': ("and", ("term", "OR"), ("term", ")")),
    'a"b"c': ("and", A, B, C),
    '""': ("term", ""),
    r'"say  \"hi\" \n\\"': ("term", 'say  "hi" n\\'),
    r"c:\temp": ("term", r"c:\temp"),
}

ERROR_POSITIONS = {
    "": 0,
    "  ": 2,
    "a AND ": 6,
    "NOT": 3,
    "OR a": 0,
    "a AND  OR b": 7,
    "(a b": 4,
    "a) b": 1,
    "a ()": 3,
    'a "b c': 2,
    r'"a\"': 0,
    r'"a\"b" )': 7,
}


def test_trees():
    assert {text: parse(text) for text in TREES} == TREES


def test_error_positions():
    for text, position in ERROR_POSITIONS.items():
        with pytest.raises(QueryError) as caught:
            parse(text)
        assert caught.value.position == position, text


def test_trees_can_be_evaluated():
    tree = parse('"red wine" NOT (sweet OR fizzy)')
    assert matches(tree, "A dry Red Wine")
    assert not matches(tree, "A sweet red wine")
