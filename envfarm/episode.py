"""The vocabulary that every stage shares. All of it is plain, serialisable data."""

from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from envfarm.files import Submission
from envfarm.inputs import encodable

# The policy may decide how long a hint is and how many there are. So the excess is dropped: if it
# were refused, a bad episode could make itself an `error`.
MOST_HINT_CHARS = 4000
MOST_HINTS = 1000


class _Value(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, ser_json_bytes="base64", val_json_bytes="base64"
    )


class Status(StrEnum):
    FINISHED = "finished"
    TRUNCATED = "truncated"
    ERROR = "error"

    @classmethod
    def after(cls, stop: "Stop | None") -> "Status":
        """Of a rollout that ended with no error."""
        return cls.FINISHED if stop is Stop.SUBMITTED else cls.TRUNCATED


class Stop(StrEnum):
    """Why the agent loop ended."""

    SUBMITTED = "submitted"
    TURN_LIMIT = "turn_limit"
    TOKEN_LIMIT = "token_limit"
    TIME_LIMIT = "time_limit"
    GUEST_LOST = "guest_lost"


class ToolCall(_Value):
    tool: str
    args: dict[str, Any]
    output: str
    """The string that the model saw."""
    failed: bool = False
    malformed: bool = False
    """What the model wrote could not be read as a call, so `args` is empty and nothing ran."""
    answered_by: Literal["harness", "agent"] | None = "harness"
    """An agent program's tools are its own, whatever their names, and `output` is only its word.

    None if it sent no output, so that the call may never have run.
    """


class Turn(_Value):
    text: str = ""
    tool_calls: list[ToolCall] = Field(default_factory=list)
    feedback: str | None = None
    """What the model was told in place of tool output, when it made no call."""
    sampled_tokens: int = 0
    reasoning: str = ""
    """What the model thought before it answered. No judge sees it."""
    is_summary: bool = False
    """`text` is what the model wrote for itself, to go on in a new context."""
    request: int | None = None
    """For an agent program, whose turns are listed thread by thread: its place in time."""
    heard: list[dict[str, Any]] | None = None
    """The agent program's next messages, if they were not just outputs and then one of a user's.

    An output's `call` is a place in `tool_calls`.
    """


class Context(_Value):
    """What the model was shown at the start of one context window.

    It holds the turns from `first_turn` up to that of the next context.
    """

    first_turn: int = Field(default=0, ge=0)
    """The place in `Episode.turns`."""
    system: str = ""
    tools: list[dict[str, Any]] = Field(default_factory=list)
    """Function schemas in the OpenAI shape."""
    opening: list[dict[str, Any]] = Field(default_factory=list)
    """The messages after the system prompt, in the OpenAI shape: each has `role` and `content`."""
    summary_request: str | None = None
    """What asked for the summary that ends it. That took the place of the last turn's outputs."""


class Routes(_Value):
    """The experts that each token went through: little-endian int16, `[tokens - 1, layers, top_k]`.

    The last token was sampled but never fed to the model, so it has no row.
    """

    layers: int = Field(gt=0)
    top_k: int = Field(gt=0)
    data: bytes = Field(repr=False)


class Segment(_Value):
    """One context window, exactly as sampled. The lists line up with `token_ids`.

    Where `loss_mask` is false the token came from the prompt or a tool, its log-prob is 0 and its
    version is -1. Log-probs are those of the distribution that was sampled, so after temperature.
    """

    token_ids: list[int]
    loss_mask: list[bool]
    logprobs: list[float]
    versions: list[int]
    temperature: float = Field(default=1.0, gt=0)
    routes: Routes | None = None

    @model_validator(mode="after")
    def _lines_up(self) -> Self:
        tokens = len(self.token_ids)
        if not tokens == len(self.loss_mask) == len(self.logprobs) == len(self.versions):
            raise ValueError("ids, mask, log-probs and versions differ in length")
        routes = self.routes
        if routes and len(routes.data) != 2 * (tokens - 1) * routes.layers * routes.top_k:
            raise ValueError("routes need one row for each token but the last")
        return self


class Check(_Value):
    """One test, case or criterion within a score. `value` says how far it holds."""

    name: str
    value: float = Field(ge=0, le=1, allow_inf_nan=False)
    reason: str = ""


class Hint(_Value):
    """What the model should have been told just before one turn. It never changes a reward."""

    turn: int = Field(ge=0, strict=True)
    """The place in `Episode.turns`, which has the self-summaries too."""
    text: str = Field(min_length=1)

    @field_validator("text", mode="before")
    @classmethod
    def _fits_a_tokenizer(cls, text: object) -> object:
        if not isinstance(text, str):
            return text
        return encodable(text.strip()[:MOST_HINT_CHARS].rstrip())


class Score(_Value):
    """One grader's verdict on one attempt."""

    value: float = Field(ge=0, le=1, allow_inf_nan=False)
    reason: str = ""
    timed_out: bool = False
    """The verdict rests on a deadline, so it is never cached."""
    checks: list[Check] = Field(default_factory=list)
    hints: list[Hint] = Field(default_factory=list)
    """They belong to one episode's turns, so a score that has any is never cached."""
    unranked: float | None = Field(default=None, ge=0, le=1, allow_inf_nan=False)
    """What the attempt earned by itself, if `value` also counts its place in its group."""

    @field_validator("hints")
    @classmethod
    def _keeps_the_first(cls, hints: list[Hint]) -> list[Hint]:
        return hints[:MOST_HINTS]


class Grade(_Value):
    """A score with its part in the reward."""

    grader: str
    weight: float
    gate: bool
    score: Score | None
    cached: bool = False
    skipped: str | None = None
    """Why the grader did not run, and so has no score."""
    is_judge: bool = False
    """The grader asks a model."""


class AgentExit(_Value):
    """How a user's own agent program ended."""

    status: int | None = None
    """None if it did not exit by itself."""
    output: str = ""
    """The start and the end of its stdout and stderr."""


class Episode(_Value):
    id: str
    task: str
    status: Status
    stop: Stop | None = None
    turns: list[Turn] = Field(default_factory=list)
    contexts: list[Context] = Field(default_factory=list, repr=False)
    """Empty if the rollout never began, or its run did not record them."""
    segments: list[Segment] = Field(default_factory=list, repr=False)
    submission: Submission = Field(default_factory=Submission, repr=False)
    agent: AgentExit | None = None
    """None on the built-in loop."""
    forfeit: str | None = None
    """Why the policy left nothing that could be graded. The reward is then 0."""
    grades: list[Grade] = Field(default_factory=list)
    reward: float | None = None
    training_reward: float | None = None
    error: str | None = None
    retries: int = 0
    seconds: dict[str, float] = Field(default_factory=dict)
    """Wall time by stage, waits included."""

    @model_validator(mode="after")
    def _error_has_no_reward(self) -> Self:
        if self.status is Status.ERROR and (self.reward, self.training_reward) != (None, None):
            raise ValueError("an episode that ended in error has no reward")
        return self

    @property
    def turns_in_time(self) -> list[tuple[int, Turn]]:
        """In the order that they were taken, each with its place in `turns`."""
        return sorted(enumerate(self.turns), key=lambda placed: placed[1].request or 0)

    @property
    def hints(self) -> list[Hint]:
        return [hint for grade in self.grades if grade.score for hint in grade.score.hints]


class Group(_Value):
    """Rollouts of one task, which share a baseline."""

    id: str
    task: str
    episodes: list[Episode]

    @property
    def scored(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.reward is not None]
