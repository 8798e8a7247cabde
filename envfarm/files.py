"""File trees as values: what a task starts with, and what a policy changed."""

import base64
import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_serializer, model_validator


class File(BaseModel):
    """One entry of a tree. A symlink's `data` is its target.

    It is made from text or bytes, or from its fields. In JSON, `base64` may stand for `data`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    data: bytes = b""
    kind: Literal["file", "symlink", "directory"] = "file"
    mode: int = Field(default=0o644, ge=0, le=0o777)

    @model_validator(mode="before")
    @classmethod
    def _from_content(cls, value: Any) -> Any:
        if isinstance(value, str | bytes):
            return {"data": value}
        if isinstance(value, dict) and isinstance(value.get("base64"), str) and "data" not in value:
            fields = dict(value)
            fields["data"] = base64.b64decode(fields.pop("base64"), validate=True)
            return fields
        return value

    @model_serializer
    def _with_base64(self) -> dict[str, object]:
        return {
            "base64": base64.b64encode(self.data).decode(),
            "kind": self.kind,
            "mode": self.mode,
        }


DIRECTORY = File(kind="directory", mode=0o755)


def check_relative(path: str) -> str:
    if "\0" in path or any(part in ("", ".", "..") for part in path.split("/")):
        raise ValueError(f"{path!r} is not a plain relative path")
    return path


def _check_folders(tree: dict[str, File]) -> dict[str, File]:
    for path in tree:
        folder = path
        while folder := folder.rpartition("/")[0]:
            if tree.get(folder, DIRECTORY).kind != "directory":
                raise ValueError(f"{path!r} lies under {folder!r}, which is not a folder")
    return tree


RelativePath: TypeAlias = Annotated[str, AfterValidator(check_relative)]
Tree: TypeAlias = Annotated[dict[RelativePath, File], AfterValidator(_check_folders)]
Changes: TypeAlias = dict[RelativePath, File | None]
"""What differs from a starting tree. `None` is a deletion."""


def digest(tree: Mapping[str, File | None]) -> str:
    hasher = hashlib.sha256()
    for path, file in sorted(tree.items()):
        hasher.update(ascii((path, file and (file.kind, file.mode, len(file.data)))).encode())
        hasher.update(file.data if file else b"")
    return hasher.hexdigest()
