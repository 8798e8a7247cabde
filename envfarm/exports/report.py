"""What an export wrote, and what it left out."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

Omission = Literal["no_transcript", "error", "no_tokens", "not_finite"]
Caveat = Literal["no_prompt", "no_scores", "heldout", "looks_numeric"]

_WORDS: dict[Omission | Caveat, str] = {
    "no_transcript": "with no transcript, which [keep] removes",
    "error": "ended in error, and so with no reward; atif, csv and parquet include errors",
    "no_tokens": "with no tokens, which only hf:, vllm: and sglang: policies record",
    "not_finite": "with log-probs that are not finite",
    "no_prompt": "with no system prompt or tool schemas, which this run did not record",
    "no_scores": "with no graders' scores, which this run kept only in transcripts",
    "heldout": "held out; to train on the rest alone, add --phase train",
    "looks_numeric": "with a task's name that a spreadsheet may take for a number or a date;"
    " import that column as text",
}


@dataclass
class Report:
    episodes: int = 0
    """Those written."""
    filtered_out: int = 0
    left_out: Counter[Omission] = field(default_factory=Counter)
    """Of those that the filters took."""
    caveats: Counter[Caveat] = field(default_factory=Counter)
    """Of those written."""

    def omissions(self) -> list[str]:
        return [f"{count} {_WORDS[cause]}" for cause, count in self.left_out.most_common()]

    def warnings(self) -> list[str]:
        return [f"{count} {_WORDS[cause]}" for cause, count in self.caveats.most_common()]

    def as_json(self) -> dict[str, Any]:
        """A public format."""
        return {
            "episodes": self.episodes,
            "filtered_out": self.filtered_out,
            "left_out": dict(self.left_out),
            "caveats": dict(self.caveats),
        }
