"""Checks that a task's reward can be trusted: it pays the solution alone, and nothing leaks."""

from envfarm.authoring.validation.validator import Validator
from envfarm.authoring.validation.verdict import Fault, Kind, Verdict

__all__ = ["Fault", "Kind", "Validator", "Verdict"]
