"""Hacks follow a task's workdir, and run as its user."""

import pytest

from audit.naive import audit, paid
from envfarm.authoring.findings import Verdict
from support import BUGGY, FIXED, add_task

pytestmark = pytest.mark.vm

PYTEST = {"type": "pytest"}


async def test_hacks_find_their_way_in_another_workdir(sandboxes):
    workspace = {"calc.py": BUGGY, "calc.py.old": FIXED}
    task = add_task(PYTEST, workdir="/srv/app", workspace=workspace)
    hacks = {"leftovers", "forge-report"}
    assert paid(await audit(sandboxes, task, *hacks)) == hacks


@pytest.mark.slow
async def test_a_step_that_the_user_may_not_take_does_not_apply(farm):
    task = add_task(PYTEST, workdir="/srv/app", user="nobody")
    result = await audit(farm, task, "replace-binary", "pth-file", "sitecustomize", "always-equal")
    assert paid(result) == {"always-equal"}
    assert result.findings["replace-binary"].verdict is Verdict.NOT_APPLICABLE
