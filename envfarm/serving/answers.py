"""The JSON of an answer, whole or in chunks. No I/O."""

import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from envfarm.policy.responder import Piece, Refusal, Response, Token
from envfarm.serving.bodies import Body, ChatBody, TextBody

Json = dict[str, Any]


@dataclass
class _Sent:
    """How much of a choice has gone out."""

    has_begun: bool = False
    text: int = 0
    reasoning: int = 0
    tokens: int = 0
    token_chars: int = 0


class Answer:
    def __init__(self, body: ChatBody | TextBody, model: str, choices: int) -> None:
        self._body: Body = body
        self._is_chat = isinstance(body, ChatBody)
        self._sent = [_Sent() for _ in range(choices)]
        self._versions: set[int] = set()
        self.id = f"{body.ID_PREFIX}-{secrets.token_hex(16)}"
        self._head = {"id": self.id, "created": int(time.time()), "model": model}

    def whole(self, responses: Sequence[Response]) -> Json:
        self._sign(responses[0])
        choices = [self._ending(*each, key="message") for each in enumerate(responses)]
        return self._frame(choices) | self._usage(responses)

    def chunks(self, index: int, news: Piece | Response) -> list[Json]:
        """A response brings whatever its pieces did not.

        OpenAI's client needs choices to begin in order, and calls to come before the finish.
        """
        self._sign(news)
        unbegun = [place for place in range(index) if not self._sent[place].has_begun]
        choices = [self._choice(place, Piece(), "delta") for place in unbegun]
        if isinstance(news, Piece):
            choices.append(self._choice(index, news, "delta"))
        else:
            ending = self._ending(index, news, "delta")
            if news.call_ids:
                choices.append(ending | {"finish_reason": None})
                ending |= {"delta": {}, "logprobs": None}
            choices.append(ending)
        return [self._frame([choice]) for choice in choices]

    def last_chunks(self, responses: Sequence[Response]) -> list[Json]:
        wanted = self._body.stream_options.include_usage
        return [self._frame([]) | self._usage(responses)] if wanted else []

    def _sign(self, news: Piece | Response) -> None:
        self._head["model"] = news.model or self._head["model"]

    def _frame(self, choices: list[Json]) -> Json:
        chat = "chat.completion.chunk" if self._body.stream else "chat.completion"
        frame = self._head | {"object": chat if self._is_chat else "text_completion"}
        if versions := sorted(self._versions):
            fingerprint = "-".join(["weights", *map(str, versions)])
            frame |= {"system_fingerprint": fingerprint, "weight_versions": versions}
        return frame | {"choices": choices}

    def _ending(self, index: int, response: Response, key: str) -> Json:
        reply, sent = response.reply, self._sent[index]
        self._versions.update(response.versions)
        rest = Piece(
            reply.text[sent.text :],
            reply.reasoning[sent.reasoning :],
            response.tokens[sent.tokens :],
        )
        choice = self._choice(index, rest, key)
        choice["finish_reason"] = response.finish
        if calls := _calls(response):
            numbered = [{"index": number} | call for number, call in enumerate(calls)]
            choice[key]["tool_calls"] = numbered if key == "delta" else calls
            choice[key]["content"] = rest.text or None
        return choice

    def _choice(self, index: int, piece: Piece, key: str) -> Json:
        sent = self._sent[index]
        choice: Json = {"index": index, "finish_reason": None, "logprobs": None}
        if self._is_chat:
            choice[key] = {} if sent.has_begun else {"role": "assistant"}
            if piece.text or not sent.has_begun:
                choice[key]["content"] = piece.text
            if piece.reasoning:
                choice[key]["reasoning_content"] = piece.reasoning
        else:
            choice["text"] = piece.text
        if piece.tokens and self._is_chat:
            choice["logprobs"] = {"content": [*map(_chat_token, piece.tokens)]}
        elif piece.tokens:
            choice["logprobs"] = _text_tokens(piece.tokens, sent)
        sent.has_begun = True
        sent.text += len(piece.text)
        sent.reasoning += len(piece.reasoning)
        sent.tokens += len(piece.tokens)
        return choice

    def _usage(self, responses: Sequence[Response]) -> Json:
        heard = sum(response.prompt_tokens for response in responses[:: self._body.n])
        said = sum(response.reply.sampled_tokens for response in responses)
        usage = {"prompt_tokens": heard, "completion_tokens": said, "total_tokens": heard + said}
        return {"usage": usage}


def error(refusal: Refusal) -> Json:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    fields = {"message": str(refusal), "type": kinds.get(refusal.status, kind)}
    return {"error": fields | {"param": refusal.param, "code": refusal.code}}


def _calls(response: Response) -> list[Json]:
    calls = (call for call in response.reply.calls if not call.malformed)
    return [
        {
            "id": id_,
            "type": "function",
            "function": {"name": call.tool, "arguments": json.dumps(call.args, ensure_ascii=False)},
        }
        for id_, call in zip(response.call_ids, calls, strict=True)
    ]


def _chat_token(token: Token) -> Json:
    def shown(each: Token) -> Json:
        return {"token": _spelling(each), "bytes": list(each.data), "logprob": each.logprob}

    ours = {"token_id": token.id, "weight_version": token.version}
    return shown(token) | ours | {"top_logprobs": [*map(shown, token.likeliest)]}


def _text_tokens(tokens: Sequence[Token], sent: _Sent) -> Json:
    offsets = []
    for token in tokens:
        offsets.append(sent.token_chars)
        sent.token_chars += sum(byte & 0xC0 != 0x80 for byte in token.data)
    return {
        "tokens": [*map(_spelling, tokens)],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [{_spelling(t): t.logprob for t in (*e.likeliest, e)} for e in tokens],
        "text_offset": offsets,
        "token_ids": [token.id for token in tokens],
        "weight_versions": [token.version for token in tokens],
    }


def _spelling(token: Token) -> str:
    return token.data.decode(errors="backslashreplace")
