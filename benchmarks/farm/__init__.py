"""The farm's speed and density: `python -m benchmarks.farm`."""
