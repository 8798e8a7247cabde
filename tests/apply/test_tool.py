import pytest

from apply.samples import AMBIGUOUS, LOGGED, SHOP, TAX, TAXED, M
from envfarm.config import ModelConfig
from envfarm.episode import Status
from envfarm.harness.apply.tool import Apply
from envfarm.harness.tool import ToolContext, ToolError
from envfarm.policy.models import Models
from envfarm.policy.protocol import Call
from judge.mock_server import completion, failure, serving
from support import add_task, run_episode

pytestmark = pytest.mark.vm


async def apply(vm, path, sketch, models=None):
    return await Apply(path=path, sketch=sketch).run(ToolContext(vm, 600, models))


def model_at(server):
    return {"spec": "openai:tiny", "base_url": server.url, "retries": 0}


async def test_an_edit_keeps_bytes_mode_and_links(vm):
    def saved(text):
        return b"# caf\xe9\n" + text.replace("\n", "\r\n").encode()[:-2]

    await vm.write("shop.py", saved(SHOP))
    await vm.exec("chmod 750 shop.py; ln shop.py hard.py; ln -s shop.py 'soft link.py'")
    output = await apply(vm, "soft link.py", M + TAX + M)
    assert output.startswith("Edited soft link.py: +2 -1 lines.\n@@ line 16 @@\n")
    assert await vm.read("hard.py") == saved(TAXED)
    status = await vm.exec("stat -c '%a %h' shop.py; readlink 'soft link.py'")
    assert status.stdout == b"750 2\nshop.py\n"


async def test_new_files_and_refusals(vm):
    assert await apply(vm, "new/a.py", "```python\nx = 1\n```") == "Wrote new/a.py."
    assert await vm.read("new/a.py") == b"x = 1\n"
    await vm.write("shop.py", SHOP.encode())
    await vm.exec("truncate -s 5M huge; printf 'a\\0' > blob")
    reasons = {"shop.py": "fits both", "huge": "over 4 MiB", "blob": "binary", "no.py": "missing"}
    for path, reason in reasons.items():
        with pytest.raises(ToolError, match=f"^{path} is unchanged: .*{reason}"):
            await apply(vm, path, AMBIGUOUS)
    assert await vm.read("shop.py") == SHOP.encode()
    assert (await vm.exec("ls")).stdout == b"blob\nhuge\nnew\nshop.py\n"


async def test_a_full_disk_changes_nothing(vm):
    await vm.write("shop.py", SHOP.encode())
    await vm.exec("fallocate -l 1T /tmp/most; cat /dev/zero >/tmp/rest")
    growth = "".join(f"NAME_{n} = '{'x' * 100}'\n" for n in range(3000))
    for path, sketch in [("shop.py", f"{M}import math\n{growth}RATE = 0.2\n{M}"), ("b.py", growth)]:
        with pytest.raises(OSError, match="No space"):
            await apply(vm, path, sketch)
    assert await vm.read("shop.py") == SHOP.encode()
    assert (await vm.exec("ls")).stdout == b"shop.py\n"


async def test_the_model_is_asked_only_when_unsure_and_never_overwrites_newer_content(vm):
    async def meddle(_):
        await vm.write("shop.py", TAXED.encode())
        return completion(LOGGED)

    async with serving() as server, Models({"apply": ModelConfig(**model_at(server))}) as models:
        server.script = [completion("No."), completion(LOGGED), meddle]
        await vm.write("shop.py", SHOP.encode())
        with pytest.raises(ToolError, match=r"fits both .*\nThe apply model did not help"):
            await apply(vm, "shop.py", AMBIGUOUS, models)
        await apply(vm, "shop.py", AMBIGUOUS, models)
        assert await vm.read("shop.py") == LOGGED.encode()
        await vm.write("shop.py", SHOP.encode())
        with pytest.raises(ToolError, match="something else wrote"):
            await apply(vm, "shop.py", AMBIGUOUS, models)
        assert await vm.read("shop.py") == TAXED.encode()
        await apply(vm, "shop.py", f"{M}RATE = 0.3\n{M}", models)
        assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("answer", "status", "reward"),
    [
        (
            lambda _: completion("def add(a, b):\n    return a - b\n    pass\n", "length"),
            Status.FINISHED,
            0,
        ),
        (
            lambda _: completion("def add(a, b):\n    b = -b\n    return a - b\n"),
            Status.FINISHED,
            1,
        ),
        (lambda _: failure(503), Status.ERROR, None),
    ],
    ids=["cut off", "right", "down"],
)
async def test_blame_in_an_episode(sandboxes, answer, status, reward):
    calls = [
        Call("apply", {"path": "calc.py", "sketch": f"{M}    b = -b\n{M}"}),
        Call("submit", {}),
    ]
    async with serving() as server:
        server.answer = answer
        models = {"apply": model_at(server)}
        episode = await run_episode(sandboxes, add_task(), *calls, models=models)
    assert (episode.status, episode.reward) == (status, reward)
