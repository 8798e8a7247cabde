"""The `rubric` grader: a model judges each attempt against weighted criteria."""

from envfarm_graders.rubric.grader import Rubric

__all__ = ["Rubric"]
