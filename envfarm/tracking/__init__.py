"""Sends a run's metrics to TensorBoard and Weights & Biases, and serves them to Prometheus.

The first two have a process each, which follows the run directory. So a run never waits for a
tracker, and neither library is imported into the controller.
"""
