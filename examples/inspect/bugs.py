"""An Inspect task whose samples each get a microVM. Only `sandbox="envfarm"` is particular to it.

inspect eval examples/inspect/bugs.py -T scripted=true    # needs no model
inspect eval examples/inspect/bugs.py --model openai/NAME
"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, python
from inspect_ai.util import OutputLimitExceededError, SandboxUnavailableError, sandbox

# The function, its wrong body, and what it should give for 6 and 3.
BUGS = [("add", "a - b", 9), ("total", "a - b", 9), ("plus", "a - b", 9), ("times", "a - b", 18)]


@task
def bugs(scripted: bool = False):
    samples = [
        Sample(
            id=name,
            input=f"Fix {name}() in calc.py. Then write what it gives for 6 and 3 to answer.txt.",
            target=str(answer),
            files={"calc.py": f"def {name}(a, b):\n    return {body}\n"},
            setup="git init -q && git add calc.py",
        )
        for name, body, answer in BUGS
    ]
    return Task(
        dataset=samples,
        solver=[use_tools(bash(timeout=60), python(timeout=60)), generate()],
        scorer=answer_file(),
        sandbox="envfarm",
        message_limit=30,
        model=get_model("mockllm/model", custom_outputs=always_adds) if scripted else None,
    )


@scorer(metrics=[accuracy()])
def answer_file():
    async def score(state, target):
        try:
            answer = (await sandbox().read_file("answer.txt")).strip()
        # A model can cause each of these, so they are scored. A fault of the farm is none of them.
        except (OSError, UnicodeError, OutputLimitExceededError, SandboxUnavailableError) as error:
            return Score(value=INCORRECT, explanation=str(error))
        return Score(value=CORRECT if answer == target.text else INCORRECT, answer=answer[:100])

    return score


def always_adds(messages, *_):
    """Stands in for a model. Its one fix is right for three of the four samples."""
    name = messages[0].text.split()[1].removesuffix("()")
    code = f"import calc; print(calc.{name}(6, 3), file=open('answer.txt', 'w'))"
    output = [
        ModelOutput.for_tool_call("mockllm", "bash", {"command": "sed -i s/-/+/ calc.py"}),
        ModelOutput.for_tool_call("mockllm", "python", {"code": code}),
        ModelOutput.from_content("mockllm", "Done."),
    ][sum(message.role == "tool" for message in messages)]
    # Otherwise Inspect downloads a tokenizer to count with.
    output.usage = ModelUsage()
    return output
