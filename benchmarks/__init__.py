"""Measurements behind the figures in docs/benchmarks.md. Run them from the repository root."""
