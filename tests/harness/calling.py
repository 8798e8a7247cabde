from envfarm.harness.setup import Harness
from envfarm.policy.protocol import Call
from support import add_task


def caller(vm, seconds_left=600, **task_fields):
    """A function that makes one tool call, and returns what the model would see."""
    toolbox = Harness().toolbox(add_task(**task_fields))

    async def call(tool, /, **args):
        return (await toolbox.execute(Call(tool, args), vm, seconds_left)).output

    return call
