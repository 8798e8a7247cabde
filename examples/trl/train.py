"""Trains a chat model with TRL's GRPOTrainer, on tasks that run and are graded in envfarm's VMs.

From the top of the checkout, with the demo's tiny model:

    pip install '.[train,trl]'
    python examples/trl/train.py "$(envfarm midtrain tasks/demo.toml)"
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from envfarm.adapters.trl import TrlEnv

TASKS = f"{Path(__file__).resolve().parents[2]}/tasks/bugfix.py:train"

# TRL can read the tool calls of well-known chat templates. The tiny model's has to be described.
TINY_MODELS_REPLIES = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|assistant|>",
    "fields": {
        "content": {"close": "<|end|>", "content": "text"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a folder, or a name on the hub")
    parser.add_argument("--tasks", default=TASKS)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128, help="of a rollout, after its prompt")
    parser.add_argument("--learning-rate", type=float, default=3e-3, help="for a real model, 1e-6")
    parser.add_argument("--out", default="runs/trl")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    if "'<|assistant|>' if add_generation_prompt" in tokenizer.chat_template:
        tokenizer.response_template = TINY_MODELS_REPLIES
    settings = GRPOConfig(
        output_dir=options.out,
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        num_generations=4,
        per_device_train_batch_size=16,
        max_tool_calling_iterations=options.turns,
        max_completion_length=options.tokens,
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
        logging_steps=1,
        report_to="none",
    )

    with TrlEnv({"farm": {"backend": options.backend}}) as env:
        trainer = GRPOTrainer(
            model=options.model,
            args=settings,
            processing_class=tokenizer,
            train_dataset=env.dataset(options.tasks),
            environment_factory=env.factories,
            reward_funcs=env.reward,
        )
        trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
