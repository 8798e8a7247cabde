"""The `[realtime]` table: what a server records, and how `envfarm learn` trains on it."""

from envfarm.config.base import Name, Table


class RealtimeConfig(Table):
    dir: Name
