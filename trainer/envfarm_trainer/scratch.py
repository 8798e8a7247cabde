"""A new model for mid-training: a Qwen3-MoE, and a tokenizer learnt from the corpus."""

from collections.abc import Iterator

from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer
from transformers import (
    AutoModelForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Qwen3MoeConfig,
    TokenizersBackend,
)

from envfarm.config import NewModel
from envfarm.policy.learning import Corpus
from envfarm_trainer import toolcalls
from envfarm_trainer.chat.tiny import TINY_TEMPLATE

_END = "<|end|>"
_ROLES = ["<|user|>", "<|assistant|>", "<|tool|>"]
# Merges may span words, so that the boilerplate of a tool call takes a token or two. They stop at
# `|`, so that no text can merge into a control token.
_PIECE = r"[^\n|]{1,256}[\n|]?|[\n|]"


def new_tokenizer(shape: NewModel, corpus: Corpus) -> PreTrainedTokenizerBase:
    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECE), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = BpeTrainer(
        vocab_size=shape.vocab_size,
        special_tokens=[_END, *_ROLES],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_texts(corpus), trainer)
    return TokenizersBackend(  # type: ignore[no-untyped-call]
        tokenizer_object=tokenizer, eos_token=_END, pad_token=_END, chat_template=TINY_TEMPLATE
    )


def new_model(shape: NewModel, tokenizer: PreTrainedTokenizerBase, context: int) -> PreTrainedModel:
    config = Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.heads,
        num_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        moe_intermediate_size=shape.expert_width,
        # A lone expert's score would be normalised to 1, and its router would get no gradient.
        norm_topk_prob=shape.top_k > 1,
        max_position_embeddings=context,
        eos_token_id=tokenizer.eos_token_id,
    )
    model: PreTrainedModel = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    return model


def _texts(corpus: Corpus) -> Iterator[str]:
    yield from corpus.texts
    for messages in corpus.transcripts:
        yield from (toolcalls.render(each) for each in messages if each["role"] != "system")
