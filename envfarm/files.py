"""File trees as values: what a task starts with, and what a policy changed."""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator


class File(BaseModel):
    """One entry of a tree. A symlink's `data` is its target. Text or bytes make a plain file."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, ser_json_bytes="base64", val_json_bytes="base64"
    )

    data: bytes = b""
    kind: Literal["file", "symlink", "directory"] = "file"
    mode: int = Field(default=0o644, ge=0, le=0o777)

    @model_validator(mode="before")
    @classmethod
    def _from_content(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = value.encode()
        return {"data": value} if isinstance(value, bytes) else value


DIRECTORY = File(kind="directory", mode=0o755)


def check_relative(path: str) -> str:
    if "\0" in path or any(part in ("", ".", "..") for part in path.split("/")):
        raise ValueError(f"{path!r} is not a plain relative path")
    return path


RelativePath: TypeAlias = Annotated[str, AfterValidator(check_relative)]
Tree: TypeAlias = dict[RelativePath, File]
Changes: TypeAlias = dict[RelativePath, File | None]
"""What differs from a starting tree. `None` is a deletion."""


def digest(tree: Mapping[str, File | None]) -> str:
    hasher = hashlib.sha256()
    for path, file in sorted(tree.items()):
        hasher.update(ascii((path, file and (file.kind, file.mode, len(file.data)))).encode())
        hasher.update(file.data if file else b"")
    return hasher.hexdigest()
