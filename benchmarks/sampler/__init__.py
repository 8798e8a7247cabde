"""The embedded sampler against batched `generate`: `python -m benchmarks.sampler`."""
