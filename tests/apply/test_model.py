"""The apply model, behind the real client and a scripted server."""

import pytest

from apply.samples import AMBIGUOUS, LOGGED, SHOP, M
from envfarm.config import ModelConfig
from envfarm.errors import ModelError
from envfarm.harness.apply.assisted import merge_with
from envfarm.harness.apply.refusals import Refusal
from envfarm.harness.apply.verifying import verify
from envfarm.policy.models import Models
from judge.mock_server import completion, failure, prompt_of, serving


@pytest.fixture
async def server():
    async with serving() as server:
        yield server


@pytest.fixture
async def ask(server):
    config = ModelConfig(spec="openai:tiny", base_url=server.url, retries=0)
    async with Models({"apply": config}) as models:

        async def ask(data):
            return (await merge_with(models.get("apply"), "shop.py", data, AMBIGUOUS)).data

        yield ask


@pytest.mark.parametrize(
    "answer",
    [
        LOGGED,
        f"```python\n{LOGGED}```",
        f"<think>Hm.</think>\n{LOGGED}",
        LOGGED.replace("\n\n", "\n"),
    ],
    ids=["plain", "fenced", "reasoned", "respaced"],
)
async def test_the_model_chooses_the_place_and_the_file_keeps_its_bytes(ask, server, answer):
    def saved(text):
        return b"\xef\xbb\xbf" + text.replace("0.2", "0.2  ").replace("\n", "\r\n").encode()[:-2]

    server.script = [completion(answer)]
    assert await ask(saved(SHOP)) == saved(LOGGED)
    assert AMBIGUOUS in prompt_of(server.requests[0])


@pytest.mark.parametrize(
    "answer",
    [
        "",
        "UNSURE",
        SHOP,
        AMBIGUOUS,
        AMBIGUOUS.replace(M, ""),
        f"Here it is:\n{LOGGED}",
        LOGGED[: LOGGED.index("def rounded")],
        LOGGED.replace("import math\n", M),
        LOGGED.replace("0.2", "0.3"),
        LOGGED.replace("log()", "log(1)"),
        LOGGED.replace("        return self.total() / len(self.items)\n", ""),
        SHOP.replace("            return 0", "            log()\n            return 0"),
        SHOP.replace("        net =", AMBIGUOUS.replace(M, "") + "        net ="),
        SHOP[: SHOP.index("        if not")] + LOGGED[LOGGED.rindex("        if not") :],
    ],
    ids=range(14),
)
def test_a_bad_answer_is_refused(answer):
    with pytest.raises(Refusal):
        verify("shop.py", SHOP.encode(), AMBIGUOUS, answer)


def test_at_a_loose_end_the_model_may_insert_or_replace_but_reach_no_further():
    text = "def f():\n    open_it()\n    read()\n    check()\n    close_it()\n"
    sketch = f"{M}    open_it()\n    scan(all)\n{M}"
    for old in ("", "    read()\n"):
        answer = text.replace(f"open_it()\n{old}", "open_it()\n    scan(all)\n")
        assert verify("a.py", text.encode(), sketch, answer).data.decode() == answer
    with pytest.raises(Refusal):
        verify("a.py", text.encode(), sketch, text.replace("read()\n    check()", "scan(all)"))


def test_the_model_spaces_a_new_function():
    method = "    def clear(self):\n        del self.items[:]\n"
    answer = SHOP.replace("    def mean", f"{method}\n    def mean")
    assert verify("shop.py", SHOP.encode(), M + method + M, answer).data.decode() == answer


def test_the_model_may_place_a_change_that_has_no_context():
    answer = SHOP.replace("if not self.items", "if len(self.items) == 0", 1)
    sketch = f"{M}        if len(self.items) == 0:\n{M}"
    assert verify("shop.py", SHOP.encode(), sketch, answer).data.decode() == answer


@pytest.mark.parametrize(
    "fault",
    [
        lambda _: completion(LOGGED[:99], "length"),
        lambda _: completion(None, "content_filter"),
        lambda _: failure(400, "too long", code="context_length_exceeded"),
        lambda request: failure(413) if "Cart" in prompt_of(request) else completion("a = 2"),
        lambda request: failure(500) if "Cart" in prompt_of(request) else completion("a = 2"),
        lambda _: completion("x\n" * 200_000),
    ],
    ids=["cut off", "filtered", "context", "request size", "chokes on it", "endless"],
)
async def test_what_the_input_can_cause_is_a_refusal(ask, server, fault):
    server.answer = fault
    with pytest.raises(Refusal):
        await ask(SHOP.encode())


@pytest.mark.parametrize("status", [401, 503])
async def test_a_model_that_is_down_is_an_error(ask, server, status):
    server.answer = lambda _: failure(status)
    with pytest.raises(ModelError, match="model 'apply'"):
        await ask(SHOP.encode())


async def test_a_long_file_is_not_sent(ask, server):
    with pytest.raises(Refusal, match="too long"):
        await ask(SHOP.encode() + b"# filler\n" * 12_000)
    assert server.requests == []
