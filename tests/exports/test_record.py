"""A run records what its model was shown."""

import json

import pytest

from envfarm.config import RunConfig
from envfarm.episode import Context, Episode, Group, Status
from envfarm.errors import InputError
from envfarm.harness.setup import Harness
from envfarm.policy.protocol import Call
from envfarm.runs.reader import read_episode, read_transcript
from envfarm.runs.rows import Phase
from envfarm.runs.writer import RunWriter
from support import add_task, run_episode, write_files

TOOLS = Harness().toolbox(add_task()).schemas


def store(run, *contexts):
    writer = RunWriter(run, RunConfig(tasks="-", policy="-"))
    episodes = [
        Episode(id=str(number), task="add", status=Status.FINISHED, contexts=[context])
        for number, context in enumerate(contexts)
    ]
    writer.add_group(add_task(), Group(id="g", task="add", episodes=episodes), Phase.EVAL, None)
    writer.finish("finished")


@pytest.mark.vm
async def test_an_episode_has_its_prompt_and_its_tools_and_knows_a_malformed_call(sandboxes):
    task = add_task(system_prompt="Work in {workspace}.")
    episode = await run_episode(sandboxes, task, Call("submit", malformed="not JSON"))
    opening = [{"role": "user", "content": "Fix add."}]
    assert episode.contexts == [Context(system="Work in /workspace.", tools=TOOLS, opening=opening)]
    assert [turn.tool_calls[0].malformed for turn in episode.turns] == [True, False]


def test_what_is_long_is_stored_once_and_read_back_whole(tmp_path):
    systems = ["Short.", "Other.", "\udcff long" * 500, "\udcff long" * 500]
    contexts = [Context(system=system, tools=TOOLS) for system in systems]
    store(tmp_path, *contexts)
    assert len(list((tmp_path / "prompts").iterdir())) == 2
    assert all(path.stat().st_size < 1000 for path in (tmp_path / "transcripts").iterdir())
    assert [read_episode(tmp_path, str(n)).episode.contexts[0] for n in range(4)] == contexts


@pytest.mark.parametrize("name", ["prompts", "prompts/system.md"])
def test_a_folder_that_has_prompts_of_its_own_is_refused(tmp_path, name):
    write_files(tmp_path, {name: "Mine."})
    with pytest.raises(InputError, match="already holds prompts"):
        store(tmp_path, Context(tools=TOOLS))


def test_a_transcript_can_name_no_file_outside_the_prompts(tmp_path):
    store(tmp_path, Context())
    path = tmp_path / "transcripts/0.json"
    contexts = [{"system": {"file": "prompts/../run.json"}}]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"contexts": contexts}))
    with pytest.raises(InputError, match=r"0\.json: file"):
        read_transcript(tmp_path, "0")
