"""Decoding that can only produce JSON of a given schema: llguidance masks all other tokens."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, cast

import llguidance.hf
import torch
from llguidance import LLMatcher
from torch import Tensor

from envfarm.config import Sampling
from envfarm.errors import InputError
from envfarm.policy import chat
from envfarm_trainer.completion import Completion
from envfarm_trainer.decoding.prediction import Prediction
from envfarm_trainer.engine import Engine
from envfarm_trainer.preflight import first_line
from envfarm_trainer.serving.constraints import LAYOUT

_LONGEST_CONTEXT = 1 << 20


@dataclass(eq=False)
class Answer(Completion):
    temperature: float = 1.0
    matcher: LLMatcher | None = None
    candidates: list[dict[int, float]] = field(default_factory=list)
    """For each token, its log-prob and those of the likeliest others that were allowed."""

    @property
    def fault(self) -> str:
        return self.matcher.get_error().partition("\n")[0] if self.matcher else ""

    @property
    def done(self) -> bool:
        return super().done or bool(self.fault)


class GuidedEngine(Engine):
    """An engine whose completions are `Answer`s, each with its own schema and temperature."""

    def __init__(self, name: str, sampling: Sampling) -> None:
        super().__init__(name, sampling)
        self._max_tokens = sampling.turn_tokens or _LONGEST_CONTEXT
        try:
            self._vocabulary = llguidance.hf.from_tokenizer(
                cast(Any, self._tokenizer), eos_token=self.chat.end_of_turn
            )
        except ValueError as error:
            cause = first_line(error)
            raise InputError(f"model {name}: its tokenizer cannot be guided: {cause}") from None

    def begin(
        self,
        messages: Sequence[Mapping[str, str]],
        schema: Mapping[str, Any] | None,
        temperature: float | None,
        seed: int | None,
        prediction: str,
    ) -> Answer:
        context = self.chat.opening([dict(message) for message in messages])
        room = self.context_tokens(at_most=_LONGEST_CONTEXT) - len(context)
        answer = Answer(context, min(room, self._max_tokens), Random(seed))
        if temperature is not None:
            answer.temperature = temperature
        if prediction:
            answer.prediction = Prediction.of(prediction, context, self._tokenizer, self.vocabulary)
        if schema is not None:
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(dict(schema)), LAYOUT)
            answer.matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        return answer

    def read(self, answer: Answer, logprobs: bool) -> chat.Completion:
        said = [token for token in answer.token_ids if token not in self._stops]
        tokens = [
            chat.Token(self._text(token), {self._text(t): p for t, p in candidates.items()})
            for token, candidates in zip(said if logprobs else (), answer.candidates, strict=False)
        ]
        return chat.Completion(self.chat.decode(said), tokens)

    def _text(self, token: int) -> str:
        return self._vocabulary.decode_str([token])

    def _sample(self, logits: Tensor, completions: Sequence[Completion]) -> None:
        # A model may have more outputs than its tokenizer has tokens.
        rows = logits[:, : self._vocabulary.vocab_size].float().cpu()
        for answer, row in zip(cast(Sequence[Answer], completions), rows, strict=True):
            self._extend(answer, row)

    def _extend(self, answer: Answer, logits: Tensor) -> None:
        if not logits.isfinite().any() or logits.isnan().any():
            raise FloatingPointError("the model's logits are not finite")
        if matcher := answer.matcher:
            allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
            logits = logits.masked_fill(allowed[: len(logits)] == 0, -torch.inf)
        token = _draw(logits, answer)
        answer.token_ids.append(token)
        answer.candidates.append(_candidates(logits, token))
        if matcher:
            matcher.consume_token(token)
        answer.stopped = matcher.is_stopped() if matcher else token in self._stops


def _draw(logits: Tensor, answer: Answer) -> int:
    if answer.temperature <= 0:
        return int(logits.argmax())
    cumulative = (logits.double() / answer.temperature).softmax(-1).cumsum(-1)
    return int(torch.searchsorted(cumulative, answer.random.random() * cumulative[-1], right=True))


def _candidates(logits: Tensor, chosen: int) -> dict[int, float]:
    logprobs = logits.log_softmax(-1)
    tokens = [*logprobs.topk(chat.TOP_LOGPROBS).indices.tolist(), chosen]
    return {token: float(logprobs[token]) for token in tokens if logprobs[token].isfinite()}
