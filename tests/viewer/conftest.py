import shutil

import pytest

from viewer import recorded
from viewer.serving import opened, served


@pytest.fixture(scope="session")
def training(tmp_path_factory):
    return recorded.training(tmp_path_factory.mktemp("viewer") / "my run")


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    return recorded.hostile(tmp_path_factory.mktemp("viewer") / "it's $(bad)")


@pytest.fixture(scope="session")
async def browser():
    from playwright.async_api import async_playwright

    chromium = shutil.which("chromium")
    assert chromium, "scripts/setup dev installs chromium"
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(
            executable_path=chromium, args=[*quiet, "--disable-gpu", "--no-first-run"]
        )


@pytest.fixture
async def page(browser):
    """The test fails on anything in the console, and on any request beyond the page's own."""
    page, faults = await browser.new_page(viewport={"width": 1280, "height": 720}), []
    page.set_default_timeout(30_000)

    def check(request):
        is_own = request.url.startswith(page.url.partition("#")[0] + "api/")
        if not (is_own or request.is_navigation_request()):
            faults.append(request.url)

    page.on("request", check)
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    yield page
    seen = list(faults)
    await page.close()
    # A test's server may end before its page does.
    assert [fault for fault in seen if "net::ERR_" not in str(fault)] == []


@pytest.fixture(params=["served", "report"])
def show(request, page, tmp_path):
    """`async with show(run, ...)` has the runs in `page`, in each of the two ways."""
    return lambda *runs: opened(
        page, runs, tmp_path / "r.html" if request.param == "report" else None
    )


@pytest.fixture
async def url(training):
    async with served(training) as url:
        yield url
