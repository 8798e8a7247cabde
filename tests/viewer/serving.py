"""Serves runs in this process, and steers a page through them."""

import asyncio
from contextlib import asynccontextmanager, suppress

import aiohttp

from envfarm.viewer.report import write_report
from envfarm.viewer.run import Run
from envfarm.viewer.server import serve


@asynccontextmanager
async def served(*paths):
    url = asyncio.get_running_loop().create_future()
    task = asyncio.create_task(serve(list(map(Run, paths)), "127.0.0.1", 0, url.set_result))
    await asyncio.wait([url, task], return_when=asyncio.FIRST_COMPLETED)
    try:
        yield url.result()
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def get(url, **options):
    async with aiohttp.request("GET", url, **options) as response:
        await response.read()
        return response


async def ask(url, question, **query):
    return await (await get(f"{url}api/{question}", params=query)).json()


@asynccontextmanager
async def opened(page, runs, report=None):
    if report:
        write_report([Run(run).catch_up() for run in runs], report)
        await page.goto(report.as_uri())
        yield await drawn(page)
        return
    async with served(*runs) as url:
        await page.goto(url)
        yield await drawn(page)
        await page.goto("about:blank")


async def drawn(page):
    """Waits for the view that the URL names, and gives its text."""
    await until(page, "document.querySelector('main').dataset.drawn === location.hash")
    return await page.inner_text("main")


async def visit(page, route):
    await page.evaluate("route => { location.hash = `#/${route}` }", route)
    return await drawn(page)


async def press(page, *keys):
    for key in keys:
        await page.keyboard.press(key)
        await drawn(page)
    return page.url.partition("#/")[2]


async def until(page, expression):
    # Playwright's own wait evaluates a string in the page, which its policy forbids.
    async with asyncio.timeout(60):
        while not await page.evaluate(expression):
            await asyncio.sleep(0.02)


async def listed(page):
    await until(page, "!document.querySelector('.progress')")
    return await page.locator("tbody td:first-child").all_inner_texts()
