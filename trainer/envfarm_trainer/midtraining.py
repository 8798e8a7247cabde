"""Next-token training on code and transcripts, as it runs in the trainer's process."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel, PreTrainedTokenizerBase, get_cosine_schedule_with_warmup

from envfarm.config import Midtrain
from envfarm.errors import TrainerError
from envfarm.policy.epochs import shuffled_epochs
from envfarm.policy.learning import Corpus
from envfarm_trainer import examples, models, scratch
from envfarm_trainer.batches import micro_batches, next_token_batch, pad
from envfarm_trainer.examples import Example

_NEW_MODEL_RATE = 3e-3
_PRETRAINED_RATE = 2e-5
_WARMUP_SHARE = 0.05
_MAX_GRAD_NORM = 1.0
_MICRO_BATCH_TOKENS = 4096


def train(
    config: Midtrain, corpus: Corpus, directory: Path, on_step: Callable[[int, float], None]
) -> None:
    model, tokenizer = _starting_point(config, corpus)
    max_tokens = models.context_tokens(model, at_most=config.sequence_tokens)
    data = examples.tokenize(corpus, tokenizer, config.model or "new_model", max_tokens)
    stream = shuffled_epochs(data, config.seed)
    rate = config.learning_rate or (_PRETRAINED_RATE if config.model else _NEW_MODEL_RATE)
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, betas=(0.9, 0.95), fused=True)
    warmup = int(config.steps * _WARMUP_SHARE)
    schedule = get_cosine_schedule_with_warmup(optimizer, warmup, config.steps)
    model.train()
    for step in range(1, config.steps + 1):
        loss = _backward(model, list(islice(stream, config.batch_size)))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRAD_NORM)
        if not math.isfinite(loss + norm.item()):
            raise TrainerError(f"mid-training diverged at step {step}; lower its learning_rate")
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        on_step(step, loss)
    models.save(model, tokenizer, directory)


def _starting_point(
    config: Midtrain, corpus: Corpus
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    device = models.prepare(config.device, config.threads)
    torch.manual_seed(config.seed)
    if config.model:
        tokenizer = models.load_tokenizer(config.model)
        return models.load_model(config.model, device), tokenizer
    tokenizer = scratch.new_tokenizer(config.new_model, corpus)
    with device:
        return scratch.new_model(config.new_model, tokenizer, config.sequence_tokens), tokenizer


def _backward(model: PreTrainedModel, batch: Sequence[Example]) -> float:
    """Adds the gradient of the mean loss a target token, and returns that loss."""
    total = sum(sum(example.loss_mask[1:]) for example in batch)
    balance = getattr(model.config, "router_aux_loss_coef", 0.0)
    mean = 0.0
    for part in micro_batches(batch, lambda example: len(example.token_ids), _MICRO_BATCH_TOKENS):
        ids, masks = zip(*part, strict=True)
        inputs, predicts, targets = next_token_batch(ids, masks, model.device)
        # The load-balancing loss keeps every expert in use. The mask keeps padding out of it.
        real = pad([inputs.new_ones(len(row) - 1) for row in ids])
        extras = {"output_router_logits": True, "attention_mask": real} if balance else {}
        output = model(input_ids=inputs, logits_to_keep=predicts, use_cache=False, **extras)
        loss = cross_entropy(output.logits, targets)
        share = len(targets) / total
        (share * (loss + balance * output.aux_loss if balance else loss)).backward()
        mean += share * loss.item()
    return mean
