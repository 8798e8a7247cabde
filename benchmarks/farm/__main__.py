"""`python -m benchmarks.farm [PART]... [--backend NAME] [--scale FRACTION]`."""

import argparse
import asyncio
import sys

from benchmarks.farm import churn, density, scaling, speed
from benchmarks.farm.memory import MemoryGuard
from envfarm import Farm

PARTS = {"speed": speed.run, "scaling": scaling.run, "density": density.run, "churn": churn.run}


async def main(parts: list[str], backend: str, scale: float) -> bool:
    async with Farm(backend) as farm:
        await farm.snapshot("python")
        print(f"     {farm.description}", flush=True)
    with MemoryGuard():
        return all([await PARTS[part](backend, scale) for part in parts])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.farm")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of VMs")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    sys.exit(not asyncio.run(main(options.parts or list(PARTS), options.backend, options.scale)))
