"""The `[release]` table: the gates between a checkpoint and a server's traffic."""

from typing import Literal, Self

from pydantic import Field, model_validator

from envfarm.config.base import Name, Table


class ReleaseConfig(Table):
    dir: Name
    quantize: Literal["fp8", "nvfp4"] | None = None
    evaluation: Name | None = None
    scavenge: bool = False
    test_route: bool = True
    mirror: float = Field(default=0.1, ge=0, le=1)
    share: float = Field(default=0.1, gt=0, le=0.9)
    requests: int = Field(default=400, ge=10, le=50_000)
    raters: int = Field(default=100, ge=0, le=50_000)
    margin: float = Field(default=0.05, ge=0, le=1)
    error_margin: float = Field(default=0.02, gt=0, le=1)
    slowdown: float = Field(default=1.5, ge=1, le=1e6)
    tail: float = Field(default=0.95, ge=0.5, le=0.999)
    gate_seconds: float = Field(default=86400.0, gt=0, le=1e8)
    keep: int = Field(default=2, ge=1, le=10_000)

    @model_validator(mode="after")
    def _judges_quality(self) -> Self:
        if not (self.evaluation or self.raters):
            raise ValueError("with `raters = 0`, only an `evaluation` can judge quality; give one")
        return self
