"""The folder or fsspec URL through which weights travel from the trainer to the policy.

A file counts only once an empty marker lies beside it, so a version appears whole or not at all
even where nothing can be renamed. Importing this needs nothing of the `train` extra.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, NamedTuple, TypeVar

from envfarm.errors import EnvfarmError, InputError
from envfarm.store_keys import cause_of
from envfarm_trainer.preflight import first_line

T = TypeVar("T")

_WAITS = (0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0)
_MARK = ".ready"
_NAME = re.compile(rf"(\d{{6,}})\.(full|delta)({re.escape(_MARK)})?")


class StoreError(EnvfarmError):
    """The store cannot be reached, read or written."""


class Item(NamedTuple):
    """A version in full, or as a delta from the one before."""

    version: int
    is_full: bool

    @property
    def name(self) -> str:
        return f"{self.version:06}.{'full' if self.is_full else 'delta'}"


class Store:
    """It blocks, and is for one thread at a time."""

    def __init__(self, url: str, waits: Sequence[float] | None = None) -> None:
        self.url = url
        path = url.removeprefix("file://")
        self.folder = None if "://" in path else Path(path).expanduser().absolute()
        """None if the store is remote."""
        self._waits = _WAITS if waits is None else waits
        self._connection: tuple[Any, str] | None = None

    def items(self) -> set[Item]:
        return {item for item, is_marker in self._list() if is_marker}

    def stamp(self, item: Item) -> str:
        """It changes if the item is written anew, as it is after a resume."""
        return str(self._call(lambda fs, root: fs.ukey(f"{root}/{item.name}{_MARK}")))

    @contextmanager
    def writing(self, item: Item) -> Iterator[BinaryIO]:
        """Adds the item if the block succeeds."""
        self._call(lambda fs, root: fs.makedirs(root, exist_ok=True))
        with self._on_disk(item) as path:
            with path.open("wb") as file:
                yield file
            if not self.folder:
                self._call(lambda fs, root: fs.put_file(str(path), f"{root}/{item.name}"))
        self._call(lambda fs, root: fs.pipe_file(f"{root}/{item.name}{_MARK}", b""))

    @contextmanager
    def reading(self, item: Item) -> Iterator[BinaryIO]:
        with self._on_disk(item) as path:
            if not self.folder:
                self._call(lambda fs, root: fs.get_file(f"{root}/{item.name}", str(path)))
            with path.open("rb") as file:
                yield file

    def remove(self, before: float = float("inf")) -> None:
        """The versions before that one, even those that were never finished. Markers go first."""
        for item, is_marker in sorted(self._list(), key=lambda found: not found[1]):
            if item.version < before:
                self._remove(item.name + _MARK * is_marker)

    def check(self) -> None:
        self._call(lambda fs, root: fs.makedirs(root, exist_ok=True))
        self._call(lambda fs, root: fs.pipe_file(f"{root}/{Item(0, False).name}", b""))
        self._list()
        self._remove(Item(0, False).name)  # No delta leads to version 0, so the name was free.

    def _list(self) -> list[tuple[Item, bool]]:
        def paths(fs: Any, root: str) -> list[str]:
            fs.invalidate_cache()
            with suppress(FileNotFoundError):
                return list(fs.ls(root, detail=False))
            return []

        names = (_NAME.fullmatch(path.rpartition("/")[2]) for path in self._call(paths))
        return [(Item(int(n[1]), n[2] == "full"), bool(n[3])) for n in names if n]

    def _remove(self, name: str) -> None:
        def remove(fs: Any, root: str) -> None:
            with suppress(FileNotFoundError):  # An earlier try may have lost only its reply.
                fs.rm_file(f"{root}/{name}")

        self._call(remove)

    @contextmanager
    def _on_disk(self, item: Item) -> Iterator[Path]:
        """A transfer of a whole file is safe to repeat, which a stream is not."""
        try:
            with ExitStack() as stack:
                folder = self.folder or stack.enter_context(TemporaryDirectory(prefix="envfarm-"))
                yield Path(folder, item.name)
        except OSError as error:
            raise self._fault(error) from None

    def _call(self, call: Callable[[Any, str], T]) -> T:
        waits = iter(() if self.folder else self._waits)
        while True:
            try:
                self._connection = self._connection or self._connect()
                return call(*self._connection)
            except InputError:
                raise
            except Exception as error:  # The backends' errors share no base class.
                self._connection = None
                if isinstance(error, FileNotFoundError) or (wait := next(waits, None)) is None:
                    raise self._fault(error) from None
            time.sleep(wait)

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        if self.folder:
            return fsspec.filesystem("file"), str(self.folder)
        try:
            fsspec.get_filesystem_class(self.url.partition("://")[0].rpartition("::")[2])
        except (ImportError, ValueError) as error:
            raise InputError(f"train.weights.store: {first_line(error)}") from None
        # A cached instance would keep its broken connection.
        fs, root = fsspec.url_to_fs(self.url, skip_instance_cache=True)
        return fs, root.rstrip("/")

    def _fault(self, error: Exception) -> StoreError:
        return StoreError(f"the weight store {self.url} failed: {cause_of(error)}")


def check(url: str) -> None:
    """Raises `InputError` unless files can be written, listed and removed there."""
    try:
        Store(url, _WAITS[:2]).check()
    except StoreError as error:
        raise InputError(f"train.weights.store: {error}") from None
