"""One model's way to hear messages and to write its turns, for sampling and for mid-training."""

import logging
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, pairwise, takewhile
from operator import eq
from typing import cast

from transformers import PreTrainedTokenizerBase

from envfarm.config import Sampling
from envfarm.errors import InputError
from envfarm.policy.protocol import Reply
from envfarm.policy.threads import arguments_of, in_call_order
from envfarm_trainer import toolcalls
from envfarm_trainer.chat import detection, lesson
from envfarm_trainer.chat.template import REQUEST, Message, Rejected, Template, Tools
from envfarm_trainer.toolcalls import END_THINK, THINK

_log = logging.getLogger("envfarm.chat")  # The display follows only `envfarm` and its children.

# Llama 3 ends a turn with this token when it awaits a tool's output.
_END_OF_MESSAGE = "<|eom_id|>"


class ChatFormat:
    """Not safe to share between threads, as a tokenizer keeps its options as state."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, model: str, sampling: Sampling | None = None
    ) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"model {model} has no chat template; use an instruction-tuned model")
        sampling = sampling or Sampling()
        try:
            self._template = template = Template(tokenizer, sampling.template)
            self._style = style = detection.detect(template, sampling.tool_format)
            self._prompted_tag = detection.reasoning_prompt(template)
        except Rejected as error:
            raise InputError(f"model {model}: its chat template is unusable: {error}") from None
        self._shows_reasoning = detection.shows_reasoning(template)
        self._news = f"{model} calls tools in the {style.syntax.name} format: {style.reason}"
        self.end_of_turn = template.end_of_turn
        self._closers = {self.end_of_turn, template.controls.get(_END_OF_MESSAGE, self.end_of_turn)}
        self.stops: frozenset[int] = frozenset({*self._closers, tokenizer.eos_token_id} - {None})
        """The tokens that end a turn."""
        self.tokenizer, self.syntax = tokenizer, style.syntax
        self.opens_reasoning = self._prompted_tag == THINK

    def opening(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """Everything before the first sampled token. Control tokens in the input stay text."""
        return self._opening(messages, tools, ours=True)

    def history(self, messages: Sequence[Message], tools: Tools = ()) -> Iterator[list[int]]:
        """A client's whole chat in pieces, up to the next sampled token. It may raise anything.

        Earlier turns are laid out as a rollout's are. Control tokens in the input stay text.
        """
        starts = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        first = messages[: starts[0]] if starts else messages
        system = [*takewhile(lambda message: message["role"] == "system", first)]
        joined = [{"role": "system", "content": "\n\n".join(map(_content, system))}][: len(system)]
        # No template takes an empty chat, and some insist that a user's turn comes first.
        opening = joined + self._later(first[len(system) :]) or [{"role": "user", "content": ""}]
        yield self._opening(opening, self._template.marked([*tools]), ours=False)
        for start, end in pairwise([*starts, len(messages)]):
            said, heard = messages[start], messages[start + 1 : end]
            yield self._template.encode_marked(self._turn_text(self._marked_turn(said)))
            yield self.sequel(-1, in_call_order(said, heard))

    def sequel(self, last: int, messages: Sequence[Message]) -> list[int]:
        """As `continuation`, for a client's messages."""
        return self._closed(last, self._follow_up(self._later(messages), ours=False))

    def continuation(self, last: int, role: str, contents: Sequence[str]) -> list[int]:
        """What follows a turn whose last token was `last`, up to the next sampled token."""
        ids = self._follow_up([{"role": role, "content": content} for content in contents])
        return self._closed(last, ids)

    def interject(self, context: list[int], text: str) -> list[int]:
        """A context that awaits a turn, as if a user had said this last, or `ValueError`.

        Only the markup at its end changes. Control tokens in the text stay text.
        """
        try:
            said = self._follow_up([REQUEST, {"role": "user", "content": text}])
        except Rejected:  # Turns must alternate.
            said = self._follow_up([REQUEST | {"content": f"{REQUEST['content']}\n\n{text}"}])
        unsaid = self._follow_up([REQUEST])
        shared = len([*takewhile(bool, map(eq, said, unsaid))])
        kept = len(context) - len(unsaid[shared:])
        if context[kept:] != unsaid[shared:]:
            raise Rejected("the context does not end as its template opens a turn")
        return context[:kept] + said[shared:]

    def read(self, ids: list[int], with_calls: bool = True) -> Reply:
        """A turn's text, reasoning and calls, from its ids without the stop token."""
        return toolcalls.parse(self.decode(ids), self.syntax, self.opens_reasoning, with_calls)

    def decode(self, ids: list[int]) -> str:
        return self._template.decode(ids)

    def transcript(
        self, messages: Sequence[Message], tools: Tools = ()
    ) -> tuple[list[int], list[bool]]:
        """The ids and loss mask that a rollout with these messages would have, or `ValueError`."""
        ids: list[int] = []
        mask: list[bool] = []
        heard: list[Message] = []
        for message in messages:
            if message["role"] != "assistant":
                heard.append(message)
                continue
            context = self._follow_up(heard) if ids else self.opening(heard, tools)
            turn = [*self._encode_turn(self._turn_text(message)), self.end_of_turn]
            ids += context + turn
            mask += [False] * len(context) + [message.get("weight") != 0] * len(turn)
            heard = []
        return ids, mask

    def _opening(self, messages: Sequence[Message], tools: Tools, ours: bool) -> list[int]:
        """Only for our own harness is a model told to call a tool in each turn, and to submit."""
        style = self._style
        if tools and self._news:  # Not before, as a judge has a format too but calls no tools.
            _log.info("%s", self._news)
            self._news = ""
        if tools and not style.result_role:
            messages, tools = (
                (lesson.teach if ours else lesson.offer)(messages, tools, style.syntax),
                (),
            )
        system_role = style.system_role and not (tools and style.system_hides_lesson)
        return self._template.ids(self._adapted(messages, system_role, ours), tools)

    def _closed(self, last: int, ids: list[int]) -> list[int]:
        return ids if last in self._closers else [self.end_of_turn, *ids]

    def _later(self, messages: Sequence[Message]) -> list[Message]:
        roles = {} if self._takes_late_system else {"system": "user"}
        return [{"role": roles.get(m["role"], m["role"]), "content": _content(m)} for m in messages]

    @cached_property
    def _takes_late_system(self) -> bool:
        return detection.takes_late_system(self._template)

    def _marked_turn(self, message: Message) -> Message:
        calls = [
            {"function": {"name": call["function"]["name"], "arguments": arguments_of(call)}}
            for call in message.get("tool_calls") or ()
        ]
        reasoning = message.get("reasoning_content") or ""
        turn = {"content": _content(message), "reasoning_content": reasoning, "tool_calls": calls}
        return cast(Message, self._template.marked(turn))

    def _follow_up(self, messages: Sequence[Message], ours: bool = True) -> list[int]:
        style = self._style
        # Some models have a second template, which is chosen when there are tools.
        tools = detection.STAND_IN_TOOLS if style.result_role else ()
        return self._template.after_a_turn(self._adapted(messages, style.system_role, ours), tools)

    def _adapted(self, messages: Sequence[Message], system_role: bool, ours: bool) -> list[Message]:
        """The messages in roles that the template takes. Some insist that turns alternate."""
        result_role = self._style.result_role
        adapted: list[Message] = []
        for role, run in groupby(messages, lambda message: message["role"]):
            contents = [message["content"] for message in run]
            if role == "tool":
                role = result_role or "user"
                answer = lesson.results if ours else lesson.labelled
                contents = contents if result_role else [answer(contents)]
            elif role == "system" and not system_role:
                role = "user"
            adapted += ({"role": role, "content": content} for content in contents)
        if result_role and system_role:
            return adapted
        return [
            {"role": role, "content": "\n\n".join(message["content"] for message in run)}
            for role, run in groupby(adapted, lambda message: message["role"])
        ]

    def _turn_text(self, message: Message) -> str:
        text = toolcalls.render(message, self._style.syntax)
        reasoning = message.get("reasoning_content", "").strip()
        if not reasoning and text.startswith(THINK) and END_THINK in text and self._prompted_tag:
            reasoning, _, text = (part.strip() for part in text[len(THINK) :].partition(END_THINK))
        if self._prompted_tag == THINK:
            return f"{reasoning}\n{END_THINK}\n\n{text}"
        if reasoning and self._shows_reasoning and not self._prompted_tag:
            return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{text}"
        return text

    def _encode_turn(self, text: str) -> list[int]:
        """Of the special tokens, a turn can hold only those of its calls and its reasoning."""
        controls, tokenizer = self._template.controls, self._template.tokenizer
        tags = [tag for tag in (*self._style.syntax.markers, THINK, END_THINK) if tag in controls]
        pieces = re.split(f"({'|'.join(map(re.escape, tags))})", text) if tags else [text]
        encoded = ([controls[p]] if p in tags else encode_text(tokenizer, p) for p in pieces)
        return [token for ids in encoded for token in ids]


def _content(message: Message) -> str:
    return message.get("content") or ""


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    return ids
