"""Reads what users wrote, and turns every fault in it into one `InputError` line."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails, from_json

from envfarm.errors import InputError

MAX_TEXT_BYTES = 16 << 20
MAX_LINE_CHARS = 64 << 20

ModelT = TypeVar("ModelT", bound=BaseModel)


class Strict(BaseModel):
    """The base of every model that users fill in: an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def matching(pattern: str, in_words: str) -> AfterValidator:
    """pydantic's own `pattern` shows the user the expression."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"should be {in_words} (got {repr(text)[:80]})")
        return text

    return AfterValidator(check)


def encodable(text: str) -> str:
    """A lone surrogate becomes `?`. No tokenizer, UTF-8 file or strict JSON parser takes one."""
    return text.encode(errors="replace").decode()


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with LF line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT_BYTES + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise unreadable(path, error) from None
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    return text


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None


def read_jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row that is not blank, after its place as `path:line`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), 1):
                if line.strip():
                    yield f"{path}:{number}", parse_row(line, f"{path}:{number}")
    except (OSError, UnicodeDecodeError) as error:
        raise unreadable(path, error) from None


def parse_row(line: str, place: str) -> Any:
    if len(line) >= MAX_LINE_CHARS:
        raise too_long(place)
    try:
        return from_json(line.rstrip(), allow_inf_nan=False)
    except ValueError as error:
        cause = str(error).replace("line 1 ", "")
        raise InputError(f"{place}: not one JSON value on one line: {cause}") from None


def too_long(place: str) -> InputError:
    return InputError(f"{place}: longer than the limit of {MAX_LINE_CHARS >> 20} MiB a line")


def unreadable(path: Path | str, error: OSError | UnicodeDecodeError) -> InputError:
    if isinstance(error, UnicodeDecodeError):
        return InputError(f"{path}: not UTF-8 text; save it as UTF-8")
    return InputError(f"{path}: {(error.strerror or str(error)).lower()}")


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Puts a file or a key before the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def validate(model: type[ModelT], data: object, place: object) -> ModelT:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InputError(f"{place}: {explain(model, error)}") from None


def explain(model: type[BaseModel], error: ValidationError, within: str = "") -> str:
    """One fault as `key: cause`."""
    fault = first_fault(error)
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"])
    key = (within + "".join(parts)).removeprefix(".")
    return f"{key}: {_cause(model, fault)}" if key else _cause(model, fault)


def first_fault(error: ValidationError) -> ErrorDetails:
    # A misspelt key also shows up as a missing one, and the misspelling is the news.
    return min(error.errors(include_url=False), key=lambda f: f["type"] != "extra_forbidden")


def _cause(model: type[BaseModel], fault: ErrorDetails) -> str:
    if fault["type"] == "extra_forbidden":
        *table, key = fault["loc"]
        return "unknown key" + suggest(str(key), _keys_at(model, table))
    if fault["type"] == "missing":
        return "required, but missing"
    if fault["type"] == "value_error":
        return fault["msg"].removeprefix("Value error, ")
    expected = "should be a table" if fault["type"] == "model_type" else fault["msg"]
    return f"{expected.removeprefix('Input ')} (got {repr(fault['input'])[:80]})"


def _keys_at(annotation: Any, path: list[int | str]) -> list[str]:
    if isinstance(annotation, UnionType) or get_args(annotation):
        return [key for inner in get_args(annotation) for key in _keys_at(inner, path)]
    fields = getattr(annotation, "model_fields", {})
    names = [part for part in path if isinstance(part, str)]
    if not names:
        return [field.alias or name for name, field in fields.items()]
    return _keys_at(fields[names[0]].annotation, [*names[1:]]) if names[0] in fields else []


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: its nearest match, or else all choices."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"; did you mean '{nearest[0]}'?"
    return f"; choose from {', '.join(choices)}" if choices else ""
