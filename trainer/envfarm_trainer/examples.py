"""A corpus as token sequences, and the order in which mid-training sees them."""

from collections.abc import Iterator
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from envfarm.errors import InputError
from envfarm.policy.learning import Corpus
from envfarm_trainer.chat import ChatFormat, encode_text


class Example(NamedTuple):
    token_ids: list[int]
    loss_mask: list[bool]


def tokenize(
    corpus: Corpus, tokenizer: PreTrainedTokenizerBase, model: str, max_tokens: int
) -> list[Example]:
    examples = [window for text in corpus.texts for window in _windows(text, tokenizer, max_tokens)]
    if corpus.transcripts:
        chat = ChatFormat(tokenizer, model)
        for number, messages in enumerate(corpus.transcripts, 1):
            try:
                ids, mask = chat.transcript(messages, messages[0].get("tools", ()))
            except ValueError as error:
                raise InputError(
                    f"midtrain.data: model {model} cannot take transcript {number}: {error}"
                ) from None
            # A later window would teach turns without the task that they answer.
            examples.append(Example(ids[:max_tokens], mask[:max_tokens]))
    if usable := [example for example in examples if any(example.loss_mask[1:])]:
        return usable
    raise InputError(f"midtrain.data: nothing to learn in sequences of {max_tokens} tokens")


def _windows(text: str, tokenizer: PreTrainedTokenizerBase, size: int) -> Iterator[Example]:
    """Windows overlap by one token, as the first token of each is never a target."""
    ids = [tokenizer.bos_token_id, *encode_text(tokenizer, text), tokenizer.eos_token_id]
    ids = [token for token in ids if token is not None]
    for start in range(0, len(ids) - 1, size - 1):
        window = ids[start : start + size]
        yield Example(window, [True] * len(window))
