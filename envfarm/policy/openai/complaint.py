"""What a server means when it sends no completion. Few have codes for it, so their words count."""

import re
from dataclasses import dataclass, field

from envfarm.inputs import encodable
from envfarm.policy.openai.wire import parse_body

_TOO_LONG = re.compile(
    r"context[ _](length|size|window|limit)|maximum (model|prompt) length|max_model_len"
    r"|(prompt|input) is too long|maximum number of tokens allowed|model token limit"
    r"|reduce the length of the messages"
    r"|tokens\) exceeds the maximum allowed length"  # SGLang
    r"|`inputs` (tokens \+|must have less than)",  # TGI and Together
    re.I,
)
_CONTEXT_TOKENS = re.compile(
    r"(?:context (?:length|size|window)|maximum (?:model|prompt) length|max_model_len|limit|>"
    r"|max_total_tokens|tokens allowed|allowed length|must be <|must have less than)"
    r"(?: is| of| only|[ :=(])*([1-9]\d{2,8})\b(?! \+)"
    r"|\b([1-9]\d{2,8}) maximum",
    re.I,
)
_REPLY_LIMIT = re.compile(r"max_(completion_|new_|output_)?tokens|maxOutputTokens", re.I)
_FILTERED = {"content_filter", "content_policy_violation", "invalid_prompt"}
_UNPARSED_CODES = {"tool_use_failed", "output_parse_failed"}  # Groq
_UNPARSED = re.compile(
    r"failed to parse (tool call|input at pos)|output that does not match the"  # llama.cpp
    r"|error parsing tool call|tool call parsing failed"  # Ollama
    r"|tokens remaining in message header|while expecting start token"  # vLLM and SGLang
    r"|model produced invalid content|could not finish the message because max_tokens",  # OpenAI
    re.I,
)
_READ_CHARS = 4000


@dataclass(frozen=True)
class Complaint:
    """A response that is not a completion. Its text is the server's, and may quote a secret."""

    status: int
    message: str = field(repr=False)
    code: str = field(repr=False)
    unparsed: str | None = field(default=None, repr=False)
    """Set if the model did answer, with what the server could not parse. Most do not quote it."""

    @property
    def too_long(self) -> bool:
        """The server says that the model's context is full."""
        said = _TOO_LONG.search(f"{self.code} {self.message}")
        return self.status in (400, 413, 422) and said is not None

    @property
    def context_tokens(self) -> int | None:
        found = _CONTEXT_TOKENS.search(self._plain_numbers) if self.too_long else None
        return int(found[1] or found[2]) if found else None

    @property
    def counts_the_reply(self) -> bool:
        """What is too long may be only the prompt together with `max_tokens`."""
        said = _REPLY_LIMIT.search(self.message) or re.search("completion|output", self.message)
        return bool(said) or self.message.startswith("Request too large")

    def reply_tokens(self, asked: int) -> int | None:
        """The cap on a reply, if the complaint is that `asked` is over it."""
        if self.too_long or self.status not in (400, 422) or not _REPLY_LIMIT.search(self.message):
            return None
        numbers = map(int, re.findall(r"\b[1-9]\d{3,8}\b", self._plain_numbers))
        return max((number for number in numbers if number < asked), default=None)

    @property
    def exceeded_limit(self) -> str | None:
        """A limit on one request that is the operator's, and not the model's."""
        if self.status in (413, 429) and self.message.startswith("Request too large"):
            return "the account's limit on tokens a minute"
        return "the server's or proxy's limit on a request's size" if self.status == 413 else None

    @property
    def filtered(self) -> bool:
        return self.code in _FILTERED

    @property
    def is_about_the_text(self) -> bool:
        """So neither another try nor other parameters would help."""
        is_refused = self.too_long or self.exceeded_limit or self.filtered
        return bool(is_refused) or self.unparsed is not None

    @property
    def may_pass(self) -> bool:
        if self.is_about_the_text or self.code == "insufficient_quota":
            return False
        return self.status in (200, 408, 409, 429) or self.status >= 500

    @property
    def _plain_numbers(self) -> str:
        return re.sub(r"(?<=\d),(?=\d{3}\b)", "", self.message[:_READ_CHARS])


def read_complaint(status: int, body: bytes, had_tools: bool = False) -> Complaint:
    value = parse_body(body)
    error = value.get("error", value) if isinstance(value, dict) else value
    if not (isinstance(error, dict) and "message" in error):
        error = {"message": error, "type": ""}
    # llama.cpp puts the status in `code`, and the kind of fault in `type`.
    code = str(error["code"] if isinstance(error.get("code"), str) else error.get("type"))
    message = encodable(str(error["message"]))
    is_unparsed = code in _UNPARSED_CODES or _UNPARSED.search(message)
    if had_tools and status in (400, 500) and is_unparsed:
        return Complaint(status, message, code, encodable(str(error.get("failed_generation", ""))))
    return Complaint(status, message, code)
