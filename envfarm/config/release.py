"""The `[release]` table: the gates between a checkpoint and a server's traffic."""

from envfarm.config.base import Name, Table


class ReleaseConfig(Table):
    dir: Name
