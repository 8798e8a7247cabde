"""The run config: every key, its default and its bounds."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, field_validator, model_validator

from envfarm.config.api import ApiConfig
from envfarm.config.api import ModelConfig as ModelConfig
from envfarm.config.base import Cost, Count, Device, Name, Positive, Table
from envfarm.config.cluster import ClusterConfig
from envfarm.config.engine import EngineConfig
from envfarm.config.feedback import FeedbackConfig
from envfarm.config.harness import HarnessConfig
from envfarm.config.objective import ObjectiveConfig
from envfarm.config.replay import ReplayConfig
from envfarm.config.retention import Retention
from envfarm.config.size import SizeConfig
from envfarm.config.tracking import Tracking
from envfarm.config.weights import WeightsConfig
from envfarm.inputs import matching

MAX_GROUP_SIZE = 128

VmMemory = Annotated[int, Field(ge=256, le=1 << 18, strict=True)]
VmDisk = Annotated[int, Field(ge=64, le=1 << 20, strict=True)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Tag = Annotated[str, matching(r"[^!\0][^\0]{0,254}", "up to 255 characters, with no leading !")]
TagFilter = Annotated[
    list[Annotated[str, matching(r"!?[^!\0][^\0]{0,254}", "a tag, or ! and a tag")]],
    Field(max_length=256),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, str | list[str]),
]


class FarmConfig(Table):
    backend: str = "auto"
    memory_mib: Annotated[Count, Field(ge=160)] | None = None
    cpu_slots: Count | None = None
    warm: int = Field(default=0, ge=0, le=10_000)
    vm_memory_mib: VmMemory = 512
    vm_disk_mib: VmDisk = 2048


class Limits(Table):
    turns: Count = 50
    tokens: Count = 32768
    summaries: int = Field(default=16, ge=0, le=10**9)
    summary_tokens: Count = 1024
    seconds: Positive = 1800.0
    reply_seconds: Positive = 3600.0


class Errors(Table):
    retries: int = Field(default=2, ge=0, le=20)
    budget: float = Field(default=0.1, ge=0, le=1)


class Sampling(Table):
    temperature: float = Field(default=1.0, ge=0.01, le=10)
    turn_tokens: Count | None = None
    batch_size: Count = 32
    cache_mib: Count | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    tool_format: Literal["auto", "hermes", "granite", "llama", "plain"] = "auto"
    template: dict[str, JsonValue] = Field(default_factory=dict)
    device: Device = "auto"
    threads: Count | None = None
    draft: Name | None = None
    draft_tokens: int = Field(default=4, ge=1, le=64)
    yield_to: Name | None = None
    api: ApiConfig = ApiConfig()
    engine: EngineConfig = EngineConfig()

    @field_validator("yield_to")
    @classmethod
    def _has_no_credentials(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"https?://[^\s@?#/]+[^\s@?#]*", url):
            raise ValueError(
                "should be a URL such as http://127.0.0.1:8000/v1, with no credentials or query;"
                " the key goes in ENVFARM_API_KEY"
            )
        return url


class LengthPenalty(Table):
    """What each token, call and turn costs at first. `k` and `q` say how fast that cost falls."""

    per_token: Cost = 1e-5
    per_tool_call: Cost = 5e-4
    per_turn: Cost = 5e-4
    k: float = Field(default=20.0, ge=1e-9, le=1e9)
    q: float = Field(default=1.0, ge=0, le=100)


class CurriculumConfig(Table):
    floor: float = Field(default=0.1, ge=0.01, le=1)


class Train(ObjectiveConfig, ReplayConfig, SizeConfig):
    trainer: str = "grpo"
    steps: Count = 100
    groups_per_step: Count = 4
    spare_groups: int = Field(default=0, ge=0, le=10**6)
    learning_rate: Positive = 1e-6
    max_staleness: int = Field(default=1, ge=0, le=64)
    max_grad_norm: Positive = 1.0
    length_penalty: LengthPenalty = LengthPenalty()
    curriculum: CurriculumConfig = CurriculumConfig()
    feedback: FeedbackConfig = FeedbackConfig()
    weights: WeightsConfig = WeightsConfig()
    checkpoint_every: Count = 50
    hand_over: Name | None = None


class MixPart(Table):
    tasks: Name
    weight: float = Field(default=1.0, gt=0, le=1e6)
    tags: TagFilter = Field(default_factory=list)


class Heldout(Table):
    tasks: Name | None = None
    share: Annotated[float, Field(gt=0, lt=1)] | None = None
    by: Tag | None = None
    every: Count | None = None
    group_size: int = Field(default=1, ge=1, le=MAX_GROUP_SIZE)

    @model_validator(mode="after")
    def _names_its_tasks_once(self) -> Self:
        if (self.tasks is None) == (self.share is None):
            raise ValueError(
                "give either `tasks`, or the `share` of the training tasks to hold out"
            )
        if self.by and not self.share:
            raise ValueError("`by` needs a `share`")
        return self


class NewModel(Table):
    """The shape of a Qwen3-MoE that mid-training starts from scratch, with its own tokenizer."""

    vocab_size: int = Field(default=512, ge=300, le=1 << 18)
    layers: Count = 2
    # The experts' grouped matrix product needs aligned rows.
    width: Count = Field(default=64, multiple_of=8)
    heads: Count = 4
    experts: int = Field(default=4, ge=1, le=1024)
    top_k: Count = 2
    expert_width: Count = Field(default=64, multiple_of=8)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice the number of heads")
        if self.top_k > self.experts:
            raise ValueError("top_k cannot be more than the number of experts")
        return self


class Midtrain(SizeConfig):
    data: list[Name] = Field(min_length=1)
    model: Name | None = None
    new_model: NewModel = NewModel()
    steps: Count = 1000
    batch_size: Count = 16
    sequence_tokens: int = Field(default=1024, ge=2, le=10**9)
    learning_rate: Positive | None = None
    seed: Seed = 0


class RunConfig(Table):
    format: Literal[1] = 1
    tasks: Name | None = None
    mix: list[MixPart] = Field(default_factory=list, max_length=256)
    tags: TagFilter = Field(default_factory=list)
    policy: str | None = None
    out: Name | None = None
    group_size: int = Field(default=1, ge=1, le=MAX_GROUP_SIZE)
    concurrency: int = Field(default=32, ge=1, le=100_000)
    seed: Seed = 0
    farm: FarmConfig = FarmConfig()
    limits: Limits = Limits()
    harness: HarnessConfig = HarnessConfig()
    errors: Errors = Errors()
    sampling: Sampling = Sampling()
    models: dict[str, ModelConfig] = Field(default_factory=dict)
    midtrain: Midtrain | None = None
    train: Train | None = None
    heldout: Heldout | None = None
    keep: Retention = Retention()
    tracking: Tracking = Tracking()
    cluster: ClusterConfig | None = None

    @property
    def parts(self) -> list[MixPart]:
        return [MixPart(tasks=self.tasks)] if self.tasks else self.mix

    @model_validator(mode="after")
    def _is_runnable(self) -> Self:
        if not self.parts:
            raise ValueError("tasks: required, but missing")
        if self.tasks and self.mix:
            raise ValueError("mix: takes the place of `tasks`, so give only one of them")
        if self.policy is None and self.midtrain is None:
            raise ValueError("policy: required, but missing; pass --policy, such as oracle")
        if self.train and self.group_size < 2:
            raise ValueError("group_size: training compares rollouts, so it needs 2 or more")
        if self.heldout and not self.train:
            raise ValueError("heldout: needs a [train] table; to evaluate, name them in `tasks`")
        return self


class MidtrainFile(Table):
    """What `envfarm midtrain` reads of a config. It passes over a run's other keys."""

    model_config = ConfigDict(extra="ignore")

    midtrain: Midtrain
