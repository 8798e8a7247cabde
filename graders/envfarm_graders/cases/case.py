"""One case, as a task's author writes it, and the rules that a list of them must keep."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import ConfigDict, Field, JsonValue, model_validator
from pydantic_core import from_json

from envfarm.inputs import Strict, matching
from envfarm_graders.cases.comparison import Tolerance

# Each leaves room under what the guest can take or return, so that a right answer is never cut.
_MAX_INPUT_BYTES = 4 << 20
_MAX_EXPECTED_BYTES = 1 << 20
_MAX_ARGS_BYTES = 20_000

_ClassName = Annotated[str, matching(r"[^\W\d]\w*", "a class's name without its module")]


class Case(Strict):
    model_config = ConfigDict(json_schema_extra={"type": ["object", "string"]})

    name: str | None = Field(default=None, min_length=1, max_length=200)
    args: list[JsonValue] = Field(default_factory=list)
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    stdin: str = ""
    expect: JsonValue = None
    raises: _ClassName | None = None
    message: str = Field(default="", max_length=500)
    """Text that the exception's message, or the program's standard error, must hold."""
    exit_code: int = Field(default=0, ge=0, le=255)
    tolerance: Tolerance | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_json_text(cls, value: Any) -> Any:
        """TOML has no null, so a case may also be written as a string of JSON."""
        return from_json(value, allow_inf_nan=False) if isinstance(value, str) else value


def check_call(case: Case, key: str) -> None:
    _refuse_keys(case, key, {"stdin", "exit_code"}, "a function")
    if ("expect" in case.model_fields_set) == (case.raises is not None):
        raise ValueError(f"{key}: give either `expect` or `raises`")
    if case.raises:
        _refuse_keys(case, key, {"tolerance"}, "a case with `raises`")
    else:
        _refuse_keys(case, key, {"message"}, "a case without `raises`")


def check_run(case: Case, key: str) -> None:
    _refuse_keys(case, key, {"kwargs", "raises"}, "a command")
    if not case.model_fields_set & {"expect", "exit_code"}:
        raise ValueError(f"{key}: give `expect`, `exit_code` or both")
    texts = [*case.args, case.expect] if "expect" in case.model_fields_set else case.args
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"{key}: a command's `args` and `expect` are strings")
    if any("\0" in str(argument) for argument in case.args):
        raise ValueError(f"{key}.args: a command's argument cannot hold a NUL")
    if len(json.dumps(case.args)) > _MAX_ARGS_BYTES:
        raise ValueError(f"{key}: a command's `args` are over {_MAX_ARGS_BYTES} bytes")


def check_sizes(cases: Sequence[Case]) -> None:
    try:
        inputs = json.dumps([(case.args, case.kwargs, case.stdin) for case in cases])
        answers = json.dumps([case.expect for case in cases])
    except ValueError:
        raise ValueError("cases: an integer has over 4300 digits") from None
    if len(inputs) > _MAX_INPUT_BYTES:
        raise ValueError(f"cases: the inputs are over {_MAX_INPUT_BYTES >> 20} MiB in all")
    if len(answers) > _MAX_EXPECTED_BYTES:
        raise ValueError(f"cases: the answers are over {_MAX_EXPECTED_BYTES >> 20} MiB in all")
    try:
        from_json(answers, allow_inf_nan=False)
    except ValueError as error:
        # Results go through the same parser, so no submission could ever pass.
        cause = str(error).partition(" at line")[0]
        raise ValueError(f"cases: an `expect` cannot be read back as JSON: {cause}") from None


def names_of(cases: Sequence[Case]) -> list[str]:
    return [case.name or f"cases[{number}]" for number, case in enumerate(cases)]


def check_names(cases: Sequence[Case]) -> None:
    seen = set()
    for number, name in enumerate(names_of(cases)):
        if name in seen:
            raise ValueError(f"cases[{number}].name: another case is named {name!r}")
        seen.add(name)


def _refuse_keys(case: Case, key: str, foreign: set[str], target: str) -> None:
    if stray := foreign & case.model_fields_set:
        raise ValueError(f"{key}.{min(stray)} does not apply to {target}")
