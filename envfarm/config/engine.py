"""The settings of the `vllm:` and `sglang:` policies."""

from envfarm.config.base import Table


class EngineConfig(Table):
    """`[sampling.engine]`."""
