"""Compares plain values, and a program's output. `got` comes from a hostile guest."""

import decimal
import re
from decimal import Decimal
from typing import Any, Literal, TypeAlias

from pydantic import ConfigDict, Field, JsonValue, model_validator

from envfarm.inputs import Strict

Whitespace: TypeAlias = Literal["exact", "trailing", "any"]

_BLANKS = " \t\r\n\f\v"
_GAP = re.compile(f"([{_BLANKS}]+)")
# The bounds keep exact arithmetic cheap. Any longer word is compared as text.
_NUMBER = re.compile(r"[+-]?(\d{1,4300}(\.\d{0,4300})?|\.\d{1,4300})([eE][+-]?\d{1,4})?", re.ASCII)
_EXACT = decimal.Context(prec=decimal.MAX_PREC)


class Tolerance(Strict):
    """A number is right if it is within either bound. `relative` is a share of the answer."""

    model_config = ConfigDict(json_schema_extra={"type": ["object", "number"]})

    absolute: float = Field(default=0.0, ge=0, strict=True)
    relative: float = Field(default=0.0, ge=0, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _from_one_number(cls, value: Any) -> Any:
        return {"absolute": value, "relative": value} if _is_number(value) else value

    def admits(self, got: Decimal, expected: Decimal) -> bool:
        """In decimal, so that 1.1 is within 0.1 of 1, and a huge integer does not overflow."""
        share = _EXACT.multiply(_decimal(self.relative), expected.copy_abs())
        margin = max(_decimal(self.absolute), share)
        return got.is_finite() and _EXACT.subtract(got, expected).copy_abs() <= margin


def same_value(got: JsonValue, expected: JsonValue, tolerance: Tolerance | None = None) -> bool:
    """Equality of plain values, except that true is not 1. It goes no deeper than `expected`."""
    if isinstance(got, list) and isinstance(expected, list):
        return len(got) == len(expected) and all(
            same_value(*pair, tolerance) for pair in zip(got, expected, strict=True)
        )
    if isinstance(got, dict) and isinstance(expected, dict):
        return got.keys() == expected.keys() and all(
            same_value(got[key], expected[key], tolerance) for key in got
        )
    if isinstance(got, bool) or isinstance(expected, bool):
        return got is expected
    if tolerance and isinstance(got, int | float) and isinstance(expected, int | float):
        return got == expected or tolerance.admits(_decimal(got), _decimal(expected))
    return got == expected


def same_output(
    got: str, expected: str, whitespace: Whitespace = "exact", tolerance: Tolerance | None = None
) -> bool:
    got, expected = tidy(got, whitespace), tidy(expected, whitespace)
    if got == expected or tolerance is None:
        return got == expected
    answers = _GAP.split(expected)
    words = _GAP.split(got, maxsplit=len(answers))
    return len(words) == len(answers) and all(
        _same_word(*pair, tolerance) for pair in zip(words, answers, strict=True)
    )


def tidy(output: str, whitespace: Whitespace) -> str:
    """The output without the white space that does not count."""
    if whitespace == "any":
        # Bytes split at ASCII white space only.
        return b" ".join(output.encode().split()).decode()
    if whitespace == "trailing":
        output = "\n".join([line.rstrip(_BLANKS) for line in output.split("\n")])
    return output.rstrip("\n")


def _same_word(got: str, expected: str, tolerance: Tolerance) -> bool:
    if got != expected and _NUMBER.fullmatch(expected) and _NUMBER.fullmatch(got):
        return tolerance.admits(Decimal(got), Decimal(expected))
    return got == expected


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _decimal(number: float) -> Decimal:
    return Decimal(repr(number) if isinstance(number, float) else number)
