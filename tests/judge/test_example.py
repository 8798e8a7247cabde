"""The example that tests and a rubric grade together, before a scripted judge."""

import pytest

from envfarm.formats.task_folder import load_task_folder
from judge.mock_server import completion, prompt_of, verdicts
from support import ROOT, run_episode, write

pytestmark = pytest.mark.vm

TASK = load_task_folder(ROOT / "examples/tests-and-rubric")
SOLUTION = {path: file.data.decode() for path, file in TASK.solution.items()}


async def reward(farm, files):
    calls = [write(path, text) for path, text in files.items()]
    episode = await run_episode(farm, TASK, *calls, models={"judge": {"spec": "openai:tiny"}})
    return episode.reward


async def test_the_solution_passes_the_tests_and_the_judge_reads_it(sandboxes, server):
    server.script = [completion(verdicts(True, True, False))]
    assert await reward(sandboxes, SOLUTION) == 1
    assert "+def test_several_parts" in prompt_of(server.requests[0])


async def test_a_fix_with_no_test_of_its_own_loses_that_share(sandboxes, server):
    server.script = [completion(verdicts(False, True, False))]
    assert await reward(sandboxes, {"durations.py": SOLUTION["durations.py"]}) == (3 + 1 / 4) / 4


async def test_code_that_does_not_work_never_reaches_the_judge(sandboxes, server):
    assert await reward(sandboxes, {"test_durations.py": SOLUTION["test_durations.py"]}) == 0
    assert server.requests == []
