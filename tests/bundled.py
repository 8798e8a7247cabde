"""The bundled task folders, and what each needs in order to run."""

import pytest

from envfarm.formats.tasks import load_tasks
from support import ROOT

TASKS = {task.name: task for _, task in load_tasks(str(ROOT / "tasks"))}


def needs_a_vm(name):
    return bool({"kernel", "live"} & set(TASKS[name].tags))


def backend_for(name):
    return "auto" if needs_a_vm(name) else "process"


def with_cost(name, *values, is_slow=False):
    """A test's parameters, marked slow if the task needs a VM or an image of its own."""
    is_slow = is_slow or needs_a_vm(name) or "extra-image" in TASKS[name].tags
    marks = [pytest.mark.slow, pytest.mark.timeout(7200)] if is_slow else []
    return pytest.param(name, *values, marks=marks, id=name)
