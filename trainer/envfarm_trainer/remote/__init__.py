"""The `vllm:` and `sglang:` policies: tokens sampled by inference engines, over HTTP."""
