"""`envfarm weights diff` and `apply`."""

from pathlib import Path

from envfarm.errors import InputError
from envfarm.inputs import naming
from envfarm_trainer import outputs
from envfarm_trainer.deltas.checkpoints import Differ, rebuild
from envfarm_trainer.deltas.format import Reader
from envfarm_trainer.deltas.pieces import take_apart


def diff(old: Path, new: Path, out: Path) -> int:
    """Returns the size of `new`, in bytes."""
    with outputs.explaining(out):
        outputs.check_free(out)
        (before, _), (after, empty_folders) = take_apart(old), take_apart(new)
        if new.is_dir() and all(piece.part.tensor is None for piece in after):
            raise InputError(f"{new}: has no safetensors file with a tensor in it")
        with outputs.creating(out) as partial, partial.open("xb") as file:
            differ = Differ(file, before)
            differ.add(after)
            differ.finish(empty_folders)
    return sum(piece.part.size for piece in after)


def apply(old: Path, delta: Path, out: Path) -> int:
    """Returns the size of the result, in bytes."""
    with outputs.explaining(out):
        outputs.check_free(out)
        before, _ = take_apart(old)
        if delta.exists() and not delta.is_file():
            raise InputError(f"{delta}: not a plain file")
        with delta.open("rb") as file, outputs.creating(out) as partial, naming(delta):
            reader = Reader(file)
            rebuild(reader, before, partial)
    return sum(entry.size for entry in reader.manifest.entries)
