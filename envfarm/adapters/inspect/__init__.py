"""Inspect's samples on envfarm's VMs. Only `sandbox` and `lifecycle` need Inspect itself."""

from envfarm.adapters.inspect.config import EnvfarmConfig

__all__ = ["EnvfarmConfig"]
