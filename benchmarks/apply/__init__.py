"""How often `apply` merges right: `python -m benchmarks.apply [REPOSITORY]`."""
