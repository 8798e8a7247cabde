"""Grading: the plugin interface, and how scores become a reward."""
