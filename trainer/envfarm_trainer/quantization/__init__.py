"""`envfarm weights quantize`. What can be checked without torch is checked here, first."""

from pathlib import Path
from typing import Any

from envfarm.errors import EnvfarmError, InputError
from envfarm.inputs import read_text
from envfarm_trainer import outputs, preflight

_SAMPLE = Path(__file__).with_name("sample.txt")


def quantize(
    model: str, form: str, out: Path, text: Path | None = None, calibration: Path | None = None
) -> dict[str, Any]:
    """Returns the report."""
    preflight.require_train_extra("compressed_tensors")
    outputs.check_free(out)
    name = preflight.locate_model(model)
    if calibration and form != "nvfp4":
        raise InputError(f"--calibration is for nvfp4 only, as {form} scales each token by itself")
    measured_on = _read(text or _SAMPLE)
    calibrated_on = _read(calibration) if calibration else None
    if calibrated_on and (measured_on in calibrated_on or calibrated_on in measured_on):
        raise InputError(f"{calibration}: overlaps the text on which KL is measured")
    with outputs.explaining(out), outputs.creating(out) as folder:
        from envfarm_trainer.quantization.job import run

        try:
            return run(name, form, folder, measured_on, calibrated_on)
        except (MemoryError, RuntimeError) as error:  # The second is torch's lack of memory too.
            raise EnvfarmError(f"cannot quantize {name}: {preflight.first_line(error)}") from None


def _read(path: Path) -> str:
    if not (text := read_text(path).strip()):
        raise InputError(f"{path}: has no text")
    return text
