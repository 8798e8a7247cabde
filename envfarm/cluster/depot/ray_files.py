"""An fsspec file system over Ray: `envfarm-ray://ACTOR/PATH` is PATH on the controller's node."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ray
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from ray.exceptions import RayTaskError

PROTOCOL = "envfarm-ray"
NAMESPACE = "envfarm-depot"

_CALL_SECONDS = 120
_BLOCK_BYTES = 8 << 20
_joining = threading.Lock()


class ServedFolders:
    """The actor's side. Each public method is an operation on a path inside those folders."""

    def __init__(self, roots: Iterable[str] = ()) -> None:
        self.roots = set(roots)

    def do(self, operation: str, path: str, *arguments: Any) -> Any:
        target = Path(os.path.normpath(path))
        if not any(target.is_relative_to(root) for root in tuple(self.roots)):
            raise PermissionError(f"{path} is not in the store")
        return getattr(self, f"_{operation}")(target, *arguments)

    def _info(self, path: Path) -> dict[str, Any]:
        status, kind = path.stat(), "directory" if path.is_dir() else "file"
        return {"type": kind, "size": status.st_size, "mtime": status.st_mtime_ns}

    def _names(self, path: Path) -> list[str]:
        return sorted(os.listdir(path))

    def _read(self, path: Path, start: int, end: int | None) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else max(end - start, 0))

    def _write(self, path: Path, offset: int, data: bytes) -> None:
        with path.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)

    def _make(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)

    def _remove(self, path: Path) -> None:
        path.rmdir() if path.is_dir() else path.unlink()


class RayFiles(AbstractFileSystem):  # type: ignore[misc]
    protocol = PROTOCOL
    blocksize = _BLOCK_BYTES

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._actors: dict[str, Any] = {}

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": self._strip_protocol(path), **self.ask("info", path)}

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        try:
            paths = [f"{path}/{name}" for name in self.ask("names", path)]
        except NotADirectoryError:
            paths = [path]
        return [self.info(each) for each in paths] if detail else paths

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        self.ask("make", path)

    def rm_file(self, path: str) -> None:
        self.ask("remove", path)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> Any:
        if start is None and end is None:
            return self.ask("read", path, 0, None)
        return super().cat_file(path, start, end)

    def pipe_file(self, path: str, value: bytes, **_: Any) -> None:
        self.ask("write", path, 0, value)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> "_File":
        return _File(self, path, mode, block_size=_BLOCK_BYTES, cache_type="none")

    def ask(self, operation: str, path: str, *arguments: object) -> Any:
        name, _, rest = self._strip_protocol(path).partition("/")
        if name not in self._actors:
            _join()
            self._actors[name] = ray.get_actor(name, NAMESPACE)
        reply = self._actors[name].files.remote(operation, f"/{rest}", *arguments)
        try:
            return ray.get(reply, timeout=_CALL_SECONDS)
        except RayTaskError as error:
            raise error.cause from None


class _File(AbstractBufferedFile):  # type: ignore[misc]
    def _fetch_range(self, start: int, end: int) -> Any:
        return self.fs.ask("read", self.path, start, end)

    def _upload_chunk(self, final: bool = False) -> bool:
        self.fs.ask("write", self.path, self.offset, self.buffer.getvalue())
        return True


def _join() -> None:
    """An actor's child, such as a trainer, is no part of Ray. It inherits RAY_ADDRESS."""
    with _joining:
        if not ray.is_initialized():
            ray.init(os.environ["RAY_ADDRESS"], log_to_driver=False, configure_logging=False)
