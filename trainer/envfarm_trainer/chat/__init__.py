"""Chat messages as token ids, and sampled ids as replies, in each model's own format."""

from envfarm_trainer.chat.format import ChatFormat, encode_text

__all__ = ["ChatFormat", "encode_text"]
