"""Takes plugins that are not installed to other nodes, where they load by the same names."""

import importlib
import os
import pickle
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from ray import cloudpickle

from envfarm import plugins
from envfarm.cluster import sources
from envfarm.config import RunConfig
from envfarm.errors import InputError
from envfarm.scratch import Scratch
from envfarm.task import Task

_INSTALLED = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class PluginCode:
    reference: str
    root: Path | None
    """The folder that it imports from."""
    files: dict[Path, bytes] = field(repr=False)
    pickled: bytes | None = field(default=None, repr=False)
    """A class from the running script or notebook, which would start a run if it were imported."""

    def install(self) -> None:
        """On a node, for as long as this process lives."""
        for path, content in self.files.items():
            if not (copy := _copy_of(path)).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)
        if self.root and (root := str(_copy_of(self.root))) not in sys.path:
            # A module is taken from the controller even if the node has one of that name.
            is_module = not plugins.is_file_reference(self.reference)
            sys.path.insert(0 if is_module else len(sys.path), root)
        importlib.invalidate_caches()
        if self.pickled:
            plugins.elsewhere[self.reference] = cache(partial(_unpickle, self))
        elif self.root and plugins.is_file_reference(self.reference):
            copy = _copy_of(self.root) / os.path.basename(self.reference)
            plugins.elsewhere[self.reference] = partial(plugins.load_reference, str(copy))


def references_of_run(config: RunConfig) -> list[str]:
    specs = [("policies", config.policy or "")]
    specs += [("policies", p.policy or "") for p in config.cluster.pools] if config.cluster else []
    specs += [("models", model.spec) for model in config.models.values()]
    names = [*_classes_in(specs), config.farm.backend, *(config.harness.tools or ())]
    return _references([*names, config.train.trainer] if config.train else names)


def references_of_task(task: Task) -> list[str]:
    return _references([*(spec.type for spec in task.graders), *(task.tools or ())])


def pack(reference: str) -> PluginCode | None:
    """None for one in an installed package, which each node needs to have too."""
    source = reference.rpartition(":")[0]
    script = getattr(sys.modules["__main__"], "__file__", None)
    if source == "__main__" or (script and Path(script).resolve() == Path(source).resolve()):
        file = Path(script).resolve() if script else None
        files = sources.gather(file, file.parent) if file else {}
        return PluginCode(reference, file and file.parent, files, _pickle(reference))
    if source.endswith(".py"):
        root = Path(source).resolve().parent
        files = sources.gather(file := Path(source).resolve(), root)
        # It may be a link with another name.
        return PluginCode(reference, root, files | {root / Path(source).name: files[file]})
    if not (start := _loose_module(source.partition(".")[0])):
        return None
    return PluginCode(reference, start.parent, sources.gather(start, start.parent))


def _loose_module(name: str) -> Path | None:
    if name in sources.OWN_PACKAGES or name in sys.stdlib_module_names:
        return None
    if not (spec := find_spec(name)):
        return None
    place = next(iter(spec.submodule_search_locations or ()), spec.origin)
    if not place or not os.path.exists(place) or _INSTALLED & set(Path(place).parts):
        return None
    return Path(os.path.abspath(place))


def _references(names: Iterable[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if ":" in name]


def _classes_in(specs: Iterable[tuple[str, str]]) -> Iterator[str]:
    for group, spec in specs:
        if (parts := spec.split(":"))[0] not in plugins.registered(group):
            yield ":".join(parts[:2])


def _pickle(reference: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(plugins.load_reference(reference)))  # type: ignore[no-untyped-call]
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"{reference} cannot be sent to other nodes ({error}); move it to a file of its own"
        ) from None


def _unpickle(code: PluginCode) -> object:
    try:
        return pickle.loads(code.pickled or b"")
    except Exception as error:
        raise InputError(f"cannot load {code.reference}: {plugins.describe_crash(error)}") from None


@cache
def _mirror() -> Scratch:
    return Scratch()


def _copy_of(path: Path) -> Path:
    return _mirror().path / path.relative_to(path.anchor)
