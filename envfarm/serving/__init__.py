"""The OpenAI-compatible endpoint, for `envfarm serve` and for agents inside VMs."""
