"""Loaders for what users write: run configs, tasks and mid-training data."""
