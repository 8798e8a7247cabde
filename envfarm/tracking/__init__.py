"""Sends a run's metrics to TensorBoard and Weights & Biases.

Each tracker has a process of its own, which follows the run directory. So a run never waits for a
tracker, and neither library is imported into the controller.
"""
