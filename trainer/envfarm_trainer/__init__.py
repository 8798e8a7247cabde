"""All torch code: the sampler, router replay, the loss and mid-training."""
