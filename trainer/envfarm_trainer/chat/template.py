"""A model's chat template, applied one piece at a time.

A template may rewrite earlier turns, and text may not encode back to the ids that were sampled. So
a history is never rendered again: each new piece is rendered after a stand-in history and cut out.
"""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, cast

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from envfarm.errors import InputError
from envfarm.inputs import suggest
from envfarm_trainer.preflight import first_line

Message = dict[str, Any]
Tools = Sequence[dict[str, Any]]

REQUEST: Message = {"role": "user", "content": "stand-in request"}
REPLY: Message = {"role": "assistant", "content": "stand-in reply"}

_ARGUMENTS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
_RESERVED = {*_ARGUMENTS, "messages", "conversations"}


class Rejected(ValueError):
    """The template cannot render these messages."""


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._variables = variables
        self._check_variables()
        added = tokenizer.added_tokens_decoder
        self.controls = {token.content: id_ for id_, token in added.items() if token.special}
        self._end = self._find_end()
        self.end_of_turn = self.controls[self._end]

    def text(self, messages: Sequence[Message], tools: Tools = (), prompt: bool = True) -> str:
        return cast(str, self._apply(messages, tools, add_generation_prompt=prompt, tokenize=False))

    def ids(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """Up to the next sampled token. Control tokens in the input stay text."""
        options = {"add_generation_prompt": True, "sanitize_control_tokens": True}
        return cast(list[int], self._apply(messages, tools, return_dict=False, **options))

    def after_a_turn(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """Everything between one turn's `end_of_turn` and the next turn's first sampled token."""
        history = [REQUEST, REPLY, *messages]
        before = self.text(history, tools).partition(REPLY["content"])[0]
        ids, earlier = self.ids(history, tools), before.count(self._end)
        ends = (place for place, token in enumerate(ids) if token == self.end_of_turn)
        if (end := next(islice(ends, earlier, None), None)) is None:
            raise Rejected(f"it does not end the assistant's turn with {self._end}")
        return ids[end + 1 :]

    def turn(self, message: Message, tools: Tools = ()) -> str:
        """An assistant's message as the template writes it, with the markup around it."""
        return self.text([REQUEST, message], tools, prompt=False).rpartition(REQUEST["content"])[2]

    def marked(self, value: Any) -> Any:
        """With its control tokens marked to stay text. transformers leaves out those in keys."""
        if isinstance(value, dict):
            return {self.marked(key): self.marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(self.marked, value)]
        return mark_control_tokens(value, self._markup)

    def encode_marked(self, text: str) -> list[int]:
        return encode_marked_chat(self.tokenizer, text)

    @cached_property
    def _markup(self) -> re.Pattern[str]:
        """Special tokens, and added ones that are tags, such as Qwen's `<tool_response>`."""
        tags = (tag for tag in self.tokenizer.get_added_vocab() if re.fullmatch("<.+>", tag))
        longest_first = sorted({*self.controls, *tags}, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)))

    def decode(self, ids: list[int]) -> str:
        return cast(str, self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _apply(self, messages: Sequence[Message], tools: Tools, **options: Any) -> Any:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), tools=[*tools] or None, **options, **self._variables
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise Rejected(first_line(error)) from None

    def _find_end(self) -> str:
        """The token that closes an assistant's turn when another follows."""
        before, after = self._controls_around_reply([REQUEST, REPLY, REQUEST])
        if not after:
            raise Rejected("no special token ends the assistant's turn")
        last = self._controls_around_reply([REQUEST, REPLY])[1]
        # As in gpt-oss, where the model picks a channel, and each has an end of its own.
        if last[:1] not in ([], after[:1]) and before != self._controls(self.text([REQUEST])):
            raise Rejected("the token that ends a turn depends on markup that envfarm cannot read")
        return after[0]

    def _controls_around_reply(self, messages: Sequence[Message]) -> tuple[list[str], list[str]]:
        before, _, after = self.text(messages, prompt=False).partition(REPLY["content"])
        return self._controls(before), self._controls(after)

    def _controls(self, text: str) -> list[str]:
        names = {id_: name for name, id_ in self.controls.items()}
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return [names[id_] for id_ in ids if id_ in names]

    def _check_variables(self) -> None:
        source = self.tokenizer.chat_template
        sources = source.values() if isinstance(source, dict) else [source]
        words = set(re.findall(r"\w+", " ".join(sources))) - _RESERVED
        for name in self._variables:
            if name in _RESERVED:
                raise InputError(f"sampling.template.{name}: envfarm sets this itself")
            if name not in words:
                raise InputError(
                    f"sampling.template.{name}: the model's chat template has no such variable"
                    + suggest(name, words)
                )
