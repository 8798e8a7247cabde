"""`python -m benchmarks.summary [PART]... [--backend NAME]`."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.summary import learning, million

PARTS = {"million": million.run, "learning": learning.run}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.summary")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        met = [PARTS[part](Path(scratch, part), options.backend) for part in options.parts or PARTS]
    sys.exit(not all(met))
