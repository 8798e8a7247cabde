"""The `harbor` grader: runs the verifier of a Harbor or Terminal-Bench task."""

from envfarm_graders.harbor.grader import Harbor

__all__ = ["Harbor"]
