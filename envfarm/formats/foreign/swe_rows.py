"""The columns of SWE-bench and SWE-smith."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_core import from_json

from envfarm.formats.foreign.keys import lacking
from envfarm.inputs import Strict, matching

# These describe a row or where it came from, and neither harness acts on them.
_DESCRIPTIONS = frozenset(
    """hints_text all_hints_text created_at environment_setup_commit pull_number issue_numbers
    commit_url commit_urls language license license_name meta split datasets text strategy
    explanation FAIL_TO_FAIL PASS_TO_FAIL""".split()  # noqa: SIM905
)
_SMITH_ID = re.compile(r".+__.+\.[0-9a-f]{8}\.[^.]+")
# Upstream's log parser took pytest's progress figures for tests, and some lists still hold them.
_PROGRESS = re.compile(r"\[\d+%\]")


def _from_json(value: Any) -> Any:
    try:
        return from_json(value) if isinstance(value, str) and value else value
    except ValueError as error:
        raise ValueError(f"should be a list, or JSON text that holds one: {error}") from None


def _as_tests(names: list[str]) -> list[str]:
    return [name for name in names if name and not (name[0] == "[" and _PROGRESS.fullmatch(name))]


def _as_statement(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty, so the policy would have nothing to go on; drop such rows")
    return text.strip()


def _as_eval_type(name: str) -> str:
    if name != "pass_and_fail":
        raise ValueError(f"envfarm does not support {name[:80]!r}, only 'pass_and_fail'")
    return name


def _assets(value: Any) -> bool:
    assets = _from_json(value)
    return bool(assets and (not isinstance(assets, dict) or any(assets.values())))


_Tests = Annotated[list[str], BeforeValidator(_from_json), AfterValidator(_as_tests)]


class Row(Strict):
    instance_id: Annotated[str, Field(min_length=1, max_length=255)]
    problem_statement: Annotated[str, AfterValidator(_as_statement)]
    repo: str = ""
    version: Annotated[str, BeforeValidator(str)] = ""
    difficulty: Any = None
    base_commit: Annotated[str, matching(r"(\w[\w./-]{0,200})?", "a git commit")] = ""
    patch: str = ""
    test_patch: str | None = None
    FAIL_TO_PASS: Annotated[_Tests, Field(min_length=1)]
    PASS_TO_PASS: _Tests = Field(default_factory=list)
    image: str = ""
    image_name: str = ""
    docker_image: str = ""
    eval_script: str = ""
    test_cmd: str = ""
    log_parser: str = ""
    eval_type: Annotated[str, AfterValidator(_as_eval_type)] = "pass_and_fail"
    image_assets: Annotated[bool, BeforeValidator(_assets), lacking("picture assets")] = False

    @model_validator(mode="before")
    @classmethod
    def _without_descriptions(cls, row: Any) -> Any:
        """An export of several sets has null in the columns that a row's own set lacks."""
        if not isinstance(row, dict):
            return row
        return {key: v for key, v in row.items() if v is not None and key not in _DESCRIPTIONS}

    @property
    def named_image(self) -> str:
        return self.image or self.image_name or self.docker_image

    @property
    def is_smith(self) -> bool:
        """Then `patch` makes the bug, where in SWE-bench it is the fix."""
        if "swesmith" in self.repo + self.named_image or _SMITH_ID.fullmatch(self.instance_id):
            return True
        return bool(self.image_name) and not self.test_patch
