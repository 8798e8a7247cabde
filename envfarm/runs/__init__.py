"""The run directory: writing it, reading it and summing it up."""
