"""Runs prune.sh beside a folder of backups, and reports what it printed and deleted."""

import os
import subprocess
import tempfile
from pathlib import Path

SCRIPT = Path("prune.sh").resolve()
SHARE = "Old [Disk] *"
# Each is modified later than the one before, whatever its name says.
FILES = [
    "mail-2025-06-10.tar.gz",
    "mail-2024-11-30.tar.gz",
    "mail-2025-06-09.tar.gz",
    "mail-2025-01-15.tar.gz",
    "mail-us-2022-05-02.tar.gz",
    "mail-us-2022-05-01.tar.gz",
    "-q3  plans?-2023-08-03.tar.gz",
    "-q3  plans?-2023-08-01.tar.gz",
    "-q3  plans?-2023-08-02.tar.gz",
    "crm-2018-04-04.tar.gz",
    "mail-current.tar.gz",
    "mail-2019-7-7.tar.gz",
    "mail-2019-07-07.tar.gz.part",
    "mail-2026-01-01.tar.gz/mail-2002-02-02.tar.gz",
]


def prune(*args):
    with tempfile.TemporaryDirectory() as root:
        share = Path(root, SHARE)
        for modified, name in enumerate(FILES):
            (share / name).parent.mkdir(exist_ok=True)
            (share / name).touch()
            os.utime(share / name, (modified, modified))
        result = subprocess.run(["bash", SCRIPT, *args], cwd=root, capture_output=True, text=True)
        seen = {
            "exit": result.returncode,
            "printed": sorted(result.stdout.splitlines()),
            "deleted": sorted(name for name in FILES if not (share / name).exists()),
        }
    if result.returncode:
        del seen["printed"]
        seen["complained"] = bool(result.stderr)
    return seen
