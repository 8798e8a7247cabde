"""What must be known here of the model that the engines run. Its weights are not loaded."""

import re
from dataclasses import dataclass

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig

from envfarm.config import Sampling
from envfarm_trainer import models
from envfarm_trainer.chat import ChatFormat
from envfarm_trainer.remote.dialect import Routing
from envfarm_trainer.routers import FAMILIES

_CANARY_REQUESTS = (
    "Write a Python function that merges two sorted lists.",
    "Why might a test pass on its own and fail in the whole suite?",
    "Tell a short story about a lighthouse.",
    "Which shell command finds the largest files in a folder?",
    "Explain what a hash table is.",
    "What is 17 times 23? Show your work.",
    "The server answers 502 after each deploy. What would you check?",
    "Suggest some names for a library that parses dates.",
)


@dataclass(frozen=True)
class Model:
    chat: ChatFormat
    stops: frozenset[int]
    vocabulary: int
    routing: Routing | None
    """None if no routes are wanted."""
    canary_prompts: list[list[int]]


def describe(name: str, sampling: Sampling, with_routes: bool) -> Model:
    models.prepare("cpu", None)
    chat = ChatFormat(models.load_tokenizer(name), name, sampling)
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    return Model(
        chat=chat,
        stops=chat.stops | _ends(name, config),
        vocabulary=config.get_text_config().vocab_size,
        routing=_routing(config) if with_routes else None,
        canary_prompts=[chat.opening([{"role": "user", "content": r}]) for r in _CANARY_REQUESTS],
    )


def _ends(name: str, config: PreTrainedConfig) -> set[int]:
    try:
        ends = GenerationConfig.from_pretrained(name).eos_token_id
    except OSError:  # The file is optional.
        ends = GenerationConfig.from_model_config(config).eos_token_id
    return {ends} if isinstance(ends, int) else set(ends or ())


def _routing(config: PreTrainedConfig) -> Routing | None:
    if (family := FAMILIES.get(config.model_type)) is None:
        return None
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    routers = {
        int(re.findall(r"\.layers\.(\d+)\.", name)[0]): module
        for name, module in outline.named_modules()
        if name.endswith(family.router_path)
    }
    if not routers:
        return None
    experts = len(routers[min(routers)].weight)
    return Routing(config.num_hidden_layers, list(routers), config.num_experts_per_tok, experts)
