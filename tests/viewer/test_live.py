import asyncio
import signal
from contextlib import asynccontextmanager, suppress

import pytest

import support
from envfarm.viewer import listing
from viewer import recorded
from viewer.serving import drawn, listed, opened, press, until, visit

pytestmark = pytest.mark.heavy

HEADING = "document.querySelector('h2').textContent"


def add_groups(writer, numbers):
    for number in numbers:
        recorded.add(writer, f"g{number}", [recorded.episode(f"g{number}-{n}") for n in range(10)])


async def test_an_update_keeps_the_scroll_the_focus_and_what_is_typed(page, tmp_path):
    writer = recorded.start(tmp_path)
    add_groups(writer, range(6))
    async with opened(page, [tmp_path]):
        await visit(page, "episodes")
        await page.focus("[name=task]")
        await page.keyboard.type("*dd")
        await press(page, "ArrowLeft")
        await page.evaluate("scrollTo(0, 500)")
        add_groups(writer, [6])
        await until(page, f"{HEADING} === '70 episodes'")
        field = "(({name, value, selectionStart}) => [name, value, selectionStart, scrollY])"
        assert await page.evaluate(f"{field}(document.activeElement)") == ["task", "*dd", 2, 500]

        await visit(page, "episodes?text=submitted")
        await listed(page)
        await page.focus("[data-key=g3-3] a")
        add_groups(writer, range(7, 11))
        await until(page, f"{HEADING} === '110 episodes'")
        assert await page.inner_text(":focus") == "g3-3"
        assert await press(page, "]") == "episodes?text=submitted&page=2"
        assert await listed(page) == [f"g10-{n}" for n in range(10)]

        await press(page, "j", "Enter")
        await page.click(".file summary")
        writer.finish("finished")
        await until(page, "document.querySelector('.bar').textContent.includes('finished')")
        assert await page.get_attribute(".file", "open") is None


async def test_a_search_can_be_stopped_and_taken_up_again(page, training, monkeypatch):
    monkeypatch.setattr(listing, "_SLICE_SECONDS", 0)
    asked, gate = [], asyncio.Event()

    async def hold(route):
        asked.append(route.request.url)
        if len(asked) == 2:
            await gate.wait()
        await route.continue_()

    await page.route("**/api/search*", hold)
    async with opened(page, [training]):
        await visit(page, "episodes?text=trust")
        await support.until(lambda: len(asked) == 2)
        await press(page, "s")
        gate.set()
        await until(page, "document.querySelector('.progress').textContent.includes('2 of 46')")
        await asyncio.sleep(0.2)
        assert len(asked) == 2
        await press(page, "s")
        assert await listed(page) == ["odd-5-0"]


@asynccontextmanager
async def started(*arguments):
    argv = [*support.ENVFARM, *map(str, arguments)]
    process = await asyncio.create_subprocess_exec(*argv, stdout=asyncio.subprocess.PIPE)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.communicate()


async def test_the_command_follows_a_real_run(page, sandboxes, tmp_path):
    task, run = support.add_task_folder(tmp_path / "add"), tmp_path / "run"
    flags = ["--policy", "oracle", "--backend", "process", "--group-size", 2, "--out", run]
    async with started("run", "--tasks", task, *flags) as runner:
        await support.until((run / "run.json").exists)
        # It waits there, so that the page sees a run that has only begun.
        runner.send_signal(signal.SIGSTOP)
        try:
            async with started("view", run) as viewer:
                await page.goto((await viewer.stdout.readline()).decode())
                assert "No episode has finished yet" in await drawn(page)
                assert "running" in await page.inner_text(".bar")
                runner.send_signal(signal.SIGCONT)
                assert await runner.wait() == 0
                await until(page, "document.querySelector('.bar').textContent.includes('finished')")
                assert "Pass rate\n1.00" in await drawn(page)
                await press(page, "2", "j", "g")
                assert await page.locator(".rollout .file .added").count() == 2
                viewer.send_signal(signal.SIGINT)
                assert await viewer.wait() == 130
                await until(page, "document.body.innerText.includes('server does not answer')")
        finally:
            with suppress(ProcessLookupError):
                runner.send_signal(signal.SIGCONT)
