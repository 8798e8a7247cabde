"""Chat messages as token ids, one piece at a time.

A template may rewrite earlier turns, and text may not encode back to the ids that were sampled. So
a history is never rendered again: each new piece is rendered after a stand-in history and cut out.
"""

from collections.abc import Sequence
from typing import Any, cast

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from envfarm.config import Sampling
from envfarm.errors import InputError
from envfarm.policy.protocol import Reply
from envfarm_trainer import toolcalls
from envfarm_trainer.preflight import first_line

Message = dict[str, Any]

_STAND_IN_REPLY = "stand-in reply"
_STAND_IN: list[Message] = [
    {"role": "user", "content": "stand-in request"},
    {"role": "assistant", "content": _STAND_IN_REPLY},
]


class ChatFormat:
    """Not safe to share between threads, as a tokenizer keeps its options as state."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, model: str, sampling: Sampling | None = None
    ) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"model {model} has no chat template; use an instruction-tuned model")
        self._tokenizer = tokenizer
        try:
            self.end_of_turn, self._stand_in_ends = self._find_end_of_turn()
            self.follow_up([{"role": "tool", "content": "stand-in output"}])
        except (TemplateError, ValueError) as error:
            cause = first_line(error)
            raise InputError(f"model {model}: its chat template is unusable: {cause}") from None

    @property
    def stops(self) -> frozenset[int]:
        """The tokens that end a turn."""
        return frozenset({self.end_of_turn})

    def continuation(self, last: int, role: str, contents: Sequence[str]) -> list[int]:
        """What follows a turn whose last token was `last`, up to the next sampled token."""
        ids = self.follow_up([{"role": role, "content": content} for content in contents])
        return ids if last == self.end_of_turn else [self.end_of_turn, *ids]

    def read(self, ids: list[int], with_calls: bool = True) -> Reply:
        """A turn's text, reasoning and calls, from its ids without the stop token."""
        text = self.decode(ids)
        return Reply(*toolcalls.parse(text)) if with_calls else Reply(text.strip())

    def opening(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]] = ()
    ) -> list[int]:
        """Everything before the first sampled token. Control tokens in the input stay text."""
        ids = self._tokenizer.apply_chat_template(
            list(messages),
            tools=[*tools] or None,
            add_generation_prompt=True,
            sanitize_control_tokens=True,
            return_dict=False,
        )
        return cast(list[int], ids)

    def follow_up(self, messages: Sequence[Message]) -> list[int]:
        """Everything between one turn's `end_of_turn` and the next turn's first sampled token."""
        ids = self.opening([*_STAND_IN, *messages])
        start = 0
        for _ in range(self._stand_in_ends):
            start = ids.index(self.end_of_turn, start) + 1
        return ids[start:]

    def decode(self, ids: list[int]) -> str:
        return cast(str, self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def transcript(self, messages: Sequence[Message]) -> tuple[list[int], list[bool]]:
        """The ids and loss mask that a rollout with these messages would have."""
        ids: list[int] = []
        mask: list[bool] = []
        heard: list[Message] = []
        for message in messages:
            if message["role"] != "assistant":
                heard.append(message)
                continue
            context = self.follow_up(heard) if ids else self.opening(heard)
            turn = [*encode_text(self._tokenizer, toolcalls.render(message)), self.end_of_turn]
            ids += context + turn
            mask += [False] * len(context) + [True] * len(turn)
            heard = []
        return ids, mask

    def _find_end_of_turn(self) -> tuple[int, int]:
        """The token that closes an assistant's turn, and how often the stand-in history has it."""
        text = cast(str, self._tokenizer.apply_chat_template(_STAND_IN, tokenize=False))
        before, _, after = (
            self._tokenizer.encode(part, add_special_tokens=False)
            for part in text.partition(_STAND_IN_REPLY)
        )
        added = self._tokenizer.added_tokens_decoder
        for token in after:
            if token in added and added[token].special:
                return token, before.count(token) + 1
        raise ValueError("no special token ends the assistant's turn")


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    return ids
