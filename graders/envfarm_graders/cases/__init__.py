"""The `cases` grader: the guest gets only inputs, and the host compares what comes back.

Expected answers never enter a VM, so no trick inside one can pass a case without its answer.
"""

from envfarm_graders.cases.grader import Cases

__all__ = ["Cases"]
