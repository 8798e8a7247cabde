"""File trees as values: what a task starts with, and what a policy changed."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    model_serializer,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema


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
_UNREAD = b"\0envfarm did not read this file\0"


def unread(mode: int) -> File:
    """Stands for an original that was too large to read."""
    return File(data=_UNREAD, mode=mode)


def is_unread(file: File | None) -> bool:
    return file is not None and file.data == _UNREAD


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


class Submission(Mapping[str, File | None]):
    """A policy's changes to the workspace. It is read-only, as all graders share it.

    `originals` has what a changed path started as, wherever the task's `workspace` says otherwise.
    `order` has the files that were written, oldest first, even if one ended as it began.
    """

    def __init__(
        self,
        changes: Mapping[str, File | None] | None = None,
        originals: Mapping[str, File | None] | None = None,
        order: Iterable[str] = (),
    ) -> None:
        self._changes = dict(changes or {})
        self._originals = dict(originals or {})
        self._order = tuple(order)

    @classmethod
    def of(cls, changes: Mapping[str, File | None]) -> "Submission":
        return changes if isinstance(changes, Submission) else cls(changes)

    @property
    def originals(self) -> Mapping[str, File | None]:
        return MappingProxyType(self._originals)

    @property
    def order(self) -> tuple[str, ...]:
        return self._order

    def __getitem__(self, path: str) -> File | None:
        return self._changes[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._changes)

    def __len__(self) -> int:
        return len(self._changes)

    def __repr__(self) -> str:
        return f"Submission{self._parts()!r}"

    def _parts(self) -> tuple[Changes, Changes, tuple[str, ...]]:
        return self._changes, self._originals, self._order

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        """It is dumped as its three parts, and is also made from a plain table of changes."""
        parts = handler.generate_schema(tuple[Changes, Changes, tuple[RelativePath, ...]])

        def validate(value: Any, check: core_schema.ValidatorFunctionWrapHandler) -> Submission:
            if isinstance(value, Submission):
                return value
            return cls(*check((value, {}, ()) if isinstance(value, Mapping) else value))

        dump = core_schema.plain_serializer_function_ser_schema(
            lambda value: cls.of(value)._parts(), return_schema=parts
        )
        return core_schema.no_info_wrap_validator_function(validate, parts, serialization=dump)


def digest(tree: Mapping[str, File | None]) -> str:
    hasher = hashlib.sha256()
    if isinstance(tree, Submission):
        hasher.update(ascii((digest(tree.originals), tree.order)).encode())
    for path, file in sorted(tree.items()):
        hasher.update(ascii((path, file and (file.kind, file.mode, len(file.data)))).encode())
        hasher.update(file.data if file else b"")
    return hasher.hexdigest()
