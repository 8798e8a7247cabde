"""How weights travel from the trainer to the policy."""

import re

from pydantic import field_validator

from envfarm.config.base import Count, Name, Table


class WeightsConfig(Table):
    """`[train.weights]`. It is copied into `run.json`, so it holds no secret."""

    store: Name | None = None
    full_every: Count = 25

    @field_validator("store")
    @classmethod
    def holds_no_secret(cls, store: str | None) -> str | None:
        """A user's name alone is no secret, and Azure's URLs name a container in its place."""
        for address in (store or "").split("://")[1:]:
            has_password = "@" in address and re.match(r"[^/@]*:", address)
            if has_password or "?" in address:
                raise ValueError(
                    "a URL is stored with the run, so it cannot have a password or a query;"
                    " give credentials in the environment, or in fsspec's own configuration"
                )
        return store
