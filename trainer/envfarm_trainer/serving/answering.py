"""Samples one turn as a client asked, and reads it as it grows."""

import codecs
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from envfarm.policy.protocol import Call, Reply
from envfarm.policy.responder import (
    ChatRequest,
    Decoding,
    Listener,
    Piece,
    Refusal,
    Response,
    TextRequest,
    Token,
)
from envfarm_trainer import toolcalls
from envfarm_trainer.completion import Completion
from envfarm_trainer.decoding.prediction import Prediction
from envfarm_trainer.serving.holding import Unfolding, UpToStop
from envfarm_trainer.source import TokenSource
from envfarm_trainer.syntaxes import Syntax

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from envfarm_trainer.chat import ChatFormat

_COLDEST = 0.01

_spellers: "WeakKeyDictionary[ChatFormat, LLTokenizer]" = WeakKeyDictionary()


class _NoCalls(Syntax):
    """With no tools on offer, whatever looks like a call is the client's to read."""

    start = "(?!)"

    def read(self, text: str, position: int) -> tuple[list[Call], int]:
        raise AssertionError

    def write(self, calls: Sequence[Call]) -> str:
        raise AssertionError


async def answer(
    source: TokenSource,
    turn: Completion,
    request: ChatRequest | TextRequest,
    listener: Listener | None = None,
) -> Response:
    """Of `request.decoding`, the seed and `max_tokens` are for the caller to put in `turn`.

    An engine, or a pass with a guess, may have sampled on past a stop string. The turn keeps
    those tokens, and the response's `sampled_tokens` leaves them out.
    """
    if request.decoding.logprobs and not source.embedded:
        param = "logprobs" if isinstance(request, TextRequest) else "top_logprobs"
        raise unsupported(param, "should be 0, as engines give no alternatives here")
    if isinstance(request, TextRequest):
        return await verbatim(source, turn, request.decoding, listener)
    if request.required or request.schema is not None:
        param = "tool_choice" if request.required else "response_format"
        raise unsupported(param, "this model's tokens cannot be constrained here")
    syntax, thinking = (
        source.chat.syntax if request.tools else _NoCalls(),
        source.chat.opens_reasoning,
    )
    unfolding = Unfolding(syntax.start, thinking)

    def unfold(piece: Piece) -> None:
        assert listener
        listener(Piece(*unfolding.add(piece.text), piece.tokens))

    raw = await verbatim(source, turn, request.decoding, listener and unfold)
    reply = toolcalls.parse(raw.reply.text, syntax, thinking)
    if not request.parallel:
        reply = replace(reply, calls=[call for call in reply.calls if not call.malformed][:1])
    return read_as(raw, reply)


async def verbatim(
    source: TokenSource, turn: Completion, decoding: Decoding, listener: Listener | None
) -> Response:
    """Like `answer`, but all that is sampled is text."""
    if decoding.temperature is not None:
        turn.temperature = decoding.temperature if decoding.temperature >= _COLDEST else 0.0
    if decoding.top_p == 0:
        turn.temperature = 0.0
    turn.top_p, turn.alternatives = decoding.top_p or 1.0, decoding.logprobs or 0
    if decoding.prediction and source.embedded:
        turn.prediction = await source.call(
            Prediction.of,
            decoding.prediction,
            turn.context,
            source.chat.tokenizer,
            source.vocabulary,
        )
    reader = _Reader(await speller_of(source), turn, decoding, listener)
    turn.on_tokens = reader.read_on if listener or decoding.stop else None
    try:
        await source.complete(turn)
    finally:
        turn.on_tokens = None
    return reader.finish()


def read_as(raw: Response, reply: Reply) -> Response:
    ids = [f"call_{secrets.token_hex(12)}" for call in reply.calls if not call.malformed]
    reply = replace(reply, sampled_tokens=raw.reply.sampled_tokens)
    finish = "tool_calls" if ids and raw.finish == "stop" else raw.finish
    return replace(raw, reply=reply, call_ids=ids, finish=finish)


def unsupported(param: str, cause: str) -> Refusal:
    return Refusal(f"{param}: {cause}", "unsupported_parameter", param)


async def speller_of(source: TokenSource) -> "LLTokenizer":
    """It has each token's bytes and, unlike the tokenizer, suits any thread."""
    return _spellers.get(source.chat) or await source.call(_make_speller, source.chat)


def _make_speller(chat: "ChatFormat") -> "LLTokenizer":
    from llguidance.hf import from_tokenizer

    if chat not in _spellers:
        _spellers[chat] = from_tokenizer(chat.tokenizer, eos_token=chat.end_of_turn)  # type: ignore[arg-type]
    return _spellers[chat]


class _Reader:
    """Takes one token at a time, so the result does not depend on how they arrive."""

    def __init__(
        self,
        speller: "LLTokenizer",
        turn: Completion,
        decoding: Decoding,
        listener: Listener | None,
    ) -> None:
        self._speller, self._turn, self._listener = speller, turn, listener
        self._lists_tokens = decoding.logprobs is not None
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._up_to = UpToStop(decoding.stop)
        self._count = 0
        self._text: list[str] = []
        self._tokens: list[Token] = []

    def read_on(self) -> None:
        turn, texts, tokens = self._turn, len(self._text), len(self._tokens)
        while self._count < len(turn.token_ids) - turn.stopped and not self._up_to.is_reached:
            data = self._bytes(turn.token_ids[self._count])
            self._text.append(self._up_to.add(self._utf8.decode(data)))
            if self._lists_tokens:
                self._tokens.append(self._token(self._count, data))
            self._count += 1
        turn.cut |= self._up_to.is_reached
        if self._listener and len(self._text) > texts:
            self._listener(Piece("".join(self._text[texts:]), tokens=self._tokens[tokens:]))

    def finish(self) -> Response:
        self.read_on()
        turn, up_to = self._turn, self._up_to
        count = self._count if up_to.is_reached else len(turn.token_ids)
        if up_to.is_reached:
            turn.stopped = False  # Any stop token came later.
        else:
            self._text += [up_to.add(self._utf8.decode(b"", final=True)), up_to.held]
        return Response(
            reply=Reply("".join(self._text), sampled_tokens=count),
            call_ids=(),
            finish="stop" if turn.stopped or up_to.is_reached else "length",
            prompt_tokens=len(turn.context),
            versions=list(dict.fromkeys(turn.versions[:count])),
            tokens=self._tokens,
        )

    def _token(self, place: int, data: bytes) -> Token:
        turn, version = self._turn, self._turn.versions[place]
        others = turn.likeliest[place] if turn.alternatives else ()
        likeliest = [Token(id_, self._bytes(id_), logprob, version) for id_, logprob in others]
        return Token(turn.token_ids[place], data, turn.logprobs[place], version, likeliest)

    def _bytes(self, token: int) -> bytes:
        # A model may have more outputs than its tokenizer has tokens.
        return self._speller.decode_bytes([token]) if token < self._speller.vocab_size else b""
