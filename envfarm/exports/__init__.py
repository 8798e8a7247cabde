"""Writes a run's episodes in the formats that other tools read."""
