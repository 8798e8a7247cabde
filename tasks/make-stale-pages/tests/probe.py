"""Edits the sources, runs `make`, and reports the pages that it wrote or deleted."""

import shutil
import subprocess
import time
from pathlib import Path


def make_after(edits, clear=()):
    # A file system's clock ticks every few milliseconds.
    time.sleep(0.05)
    for folder in clear:
        shutil.rmtree(folder, ignore_errors=True)
    for name, text in edits.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if text:
            Path(name).write_text(f"{text}\n")
        else:
            Path(name).unlink()
    before = _dates()
    if subprocess.run(["make"], capture_output=True).returncode:
        return "failed"
    after = _dates()
    changed = {path for path, _ in before.items() ^ after.items()}
    return {
        str(path.relative_to("public")): path.read_text().split() if path in after else "deleted"
        for path in changed
    }


def _dates():
    return {path: path.stat().st_mtime_ns for path in Path("public").rglob("*.html")}
