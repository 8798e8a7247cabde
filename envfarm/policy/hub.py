"""A model's files on this machine, to be sent to one that may not reach the hub."""

import os
from pathlib import Path

from envfarm.errors import InputError
from envfarm.plugins import describe_crash

SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt")


def model_folder(model: str, with_weights: bool = True) -> Path:
    """Takes a folder or a hub name. It blocks, and downloads what the hub's cache lacks."""
    if os.path.isdir(model):
        return Path(model)
    if not with_weights:
        return _download(model, *SMALL_FILES)
    folder = _download(model, *SMALL_FILES, "model*.safetensors")
    return folder if any(folder.glob("*.safetensors")) else _download(model, "pytorch_model*.bin")


def _download(model: str, *patterns: str) -> Path:
    # It comes with the `train` extra.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns)))
    except Exception as error:  # The hub's errors share no base class.
        raise InputError(f"cannot load model {model}: {describe_crash(error)}") from None
