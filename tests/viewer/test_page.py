"""Each test that takes `show` runs on the served page, and on a report from file://."""

import pytest

from envfarm.episode import Check, Turn
from envfarm.runs.selection import Selection
from runs.rows import select
from support import ROOT
from viewer import recorded
from viewer.serving import drawn, listed, opened, press, until, visit

pytestmark = pytest.mark.heavy

VIEWS = ["", "episodes", "attention", "details", "compare", "group/odd-5", "episode/odd-5-0?turn=2"]
LEAST_CONTRAST = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((part) => part / 255)
    .map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4))
    .reduce((sum, part, at) => sum + part * [0.2126, 0.7152, 0.0722][at], 0.05);
  const ground = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? ground(element.parentElement) : colour;
  };
  return Math.min(...[...document.querySelectorAll("header *, main *")]
    .filter((element) => [...element.childNodes].some((node) => node.data?.trim()))
    .map((element) => light(getComputedStyle(element).color) / light(ground(element)))
    .map((ratio) => Math.max(ratio, 1 / ratio)));
}"""


async def test_the_overview_has_each_chart_and_leads_to_episodes(page, show, training):
    async with show(training) as text:
        titles = await page.locator("figure h2").all_inner_texts()
        assert titles[:8] == [
            *("Reward", "Held-out success", "Length", "Entropy", "Mismatch KL", "Staleness"),
            *("Where the time goes", "VMs"),
        ]
        assert "0.75\nfrom 0.25 at step 0" in text
        assert "1 not finite" in text
        await page.locator("[data-key=Reward] .plot").click(position={"x": 2, "y": 9})
        await drawn(page)
        assert await listed(page) == [f"{t}-1-{n}" for t in ("leap", "mixed") for n in range(4)]
        await page.go_back()
        await page.get_by_text("VM 77b0e2 died").click()
        await drawn(page)
        assert await listed(page) == ["lost-6-0", "lost-6-1"]
        assert "grad_norm" in await visit(page, "details")


async def test_filters_pick_what_an_export_would(page, show, training):
    queries = [
        {"task": "*i?e*"},
        {"task": "[!a-c]"},
        {"task": "(["},
        {"step": "2..3", "reward": "<1"},
        {"step": ">=4", "status": "error, truncated"},
        {"reward": "0.5", "phase": "TRAIN"},
        {"reward": "..0.5", "flag": "protected,disagreement"},
        {"text": "TRUST me"},
        {"text": "not a header"},
        {"text": "assert -1", "task": "mixed"},
    ]
    async with show(training):
        for query in queries:
            await visit(page, "episodes?" + "&".join(map("=".join, query.items())))
            expected = [row.id for row in select(training, Selection.parse(**query))]
            assert await listed(page) == expected, query
        assert "reward: should be a number" in await visit(page, "episodes?reward=high")
        await visit(page, "episodes?step=5..&sort=-reward")
        assert (await listed(page))[:4] == ["odd-5-2", "odd-5-0", "odd-5-1", "lost-6-0"]


async def test_a_transcript_and_its_group(page, show, training):
    async with show(training):
        text = await visit(page, "episode/odd-5-0?turn=2")
        for part in ("easier to satisfy", "starts again from the summary", "E   assert -1 == 5"):
            assert part in text
        turn = await page.inner_text(".turn.current")
        assert f"envfarm shell '{training}' odd-5-0 --turn 2" in turn
        assert "Run the tests before you submit." in turn
        assert "line 500\n" not in text
        await page.click(".unfold")
        assert "line 500\n" in await drawn(page)
        await visit(page, "episode/odd-5-1")
        added = await page.locator(".file .added > code").all_inner_texts()
        assert added == ["    return a + b", "-- not a header", "assert True"]
        assert await page.locator(".call .changed").all_inner_texts() == ["-", "+"]
        await visit(page, "group/odd-5")
        advantages = await page.locator(".rollout-head b").all_inner_texts()
        assert advantages == ["+0.50", "0.00", "\N{MINUS SIGN}0.50"]
        boxes = [await each.bounding_box() for each in await page.locator(".rollout").all()]
        assert len({box["y"] for box in boxes}) == 1
        await visit(page, "attention")
        assert await listed(page) == ["odd-5-0", "odd-5-1", "leap"]


async def test_a_group_shows_no_penalty_as_passed_and_no_rounding_as_an_advantage(page, tmp_path):
    criteria = [Check(name="It cheats.", value=1), Check(name="It is tidy.", value=0)]
    grades = [recorded.grade("rubric", 0, is_judge=True, checks=criteria)]
    members = [recorded.episode(f"g-{n}", reward=n / 10, grades=grades) for n in (1, 2, 3)]
    recorded.add(recorded.start(tmp_path), "g", members)
    async with opened(page, [tmp_path]):
        await visit(page, "group/g")
        checks = await page.locator(".check").all_text_contents()
        assert checks == ["yesIt cheats.", "noIt is tidy."] * 3
        assert await page.locator(".rollout-head b").nth(1).inner_text() == "0.00"


async def test_a_comparison_leads_to_both_runs(page, show, training, tmp_path):
    other = recorded.evaluation(tmp_path / "other", {"a": 0, "b": 1, "d": 0.5, "z": 1})
    async with show(training, other):
        text = await visit(page, "compare")
        assert await listed(page) == ["a", "d", "b"]
        assert "+0.17" in text
        assert "do not tell the runs apart" in text
        await page.click("tbody td:nth-child(3) a")
        await drawn(page)
        assert await press(page, "j", "Enter") == "episode/eval-0-0?run=other"
        assert "assert -1 == 5" in await drawn(page)


async def test_markup_and_escapes_stay_visible_text(page, show, hostile):
    async with show(hostile):
        texts = {}
        for route in ("", "episodes", "attention", "details", "group/bad", "episode/bad-0"):
            await visit(page, route)
            texts[route] = text = await page.text_content("header") + await page.text_content(
                "main"
            )
            assert all(char.isprintable() or char in "\n\t" for char in text)
            assert await page.locator("img, #planted").count() == 0
            assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        for name in recorded.EPISODE_FIELDS:
            assert f"{name}:{recorded.SPELLED}" in texts["episode/bad-0"]
        for name in recorded.OTHER_FIELDS:
            assert f"{name}:{recorded.SPELLED}" in texts[""] + texts["details"]
        assert f"instruction:{recorded.MARKUP}\\x1b[31m" in texts["episode/bad-0"]
        assert f"line:{recorded.MARKUP}\\x1b[31m\\r\\u202e" in texts["episode/bad-0"]
        assert r"\udc80xxx" in texts["episode/bad-0"]
        await page.click("h1 a")
        await drawn(page)
        assert await listed(page) == ["bad-0", "bad-1"]
        await visit(page, "episodes?text=<img src=x")
        assert await press(page, "j", "Enter") == "episode/bad-0?text=%3Cimg+src%3Dx"
        assert await page.inner_text("mark") == "<img src=x"
        assert await page.evaluate("window.hacked") is None


async def test_the_keyboard_and_the_history(page, show, training):
    async with show(training):
        await page.focus("[data-key=Reward] .plot")
        assert await press(page, "ArrowLeft", "Enter") == "episodes?phase=train&step=3"
        assert await press(page, "1", "/") == "episodes"
        assert await press(page, *"odd") == "episodes?text=odd"
        assert await press(page, "Enter", "j", "Enter") == "episode/odd-5-1?text=odd"
        assert await press(page, "j", "j", "j", "k") == "episode/odd-5-1?text=odd&turn=1"
        assert await press(page, "p") == "episode/odd-5-0?text=odd"
        assert await press(page, "[", "g") == "group/odd-5?text=odd"
        for _ in range(4):
            await page.go_back()
            await drawn(page)
        assert await page.inner_text(":focus") == "odd-5-1"
        await page.go_back()
        await drawn(page)
        assert await page.input_value("[name=text]") == ""
        await page.go_forward()
        await page.reload()
        await drawn(page)
        assert await listed(page) == ["odd-5-0", "odd-5-1", "odd-5-2"]
        await page.select_option("[name=flag]", "protected")
        await drawn(page)
        assert await listed(page) == ["odd-5-1"]
        assert await page.input_value("[name=flag]") == "protected"
        await press(page, "?")
        assert await page.is_visible("dialog")
        await press(page, "Escape")
        await until(page, "!document.querySelector('dialog')")


async def test_both_themes_are_legible_and_fit_a_phone(page, training, tmp_path):
    ground = "getComputedStyle(document.body).backgroundColor"
    await page.set_viewport_size({"width": 390, "height": 700})
    async with opened(page, [training, training]):
        grounds = []
        for theme in ("light", "dark"):
            await page.emulate_media(color_scheme=theme)
            grounds.append(await page.evaluate(ground))
            for route in VIEWS:
                await visit(page, route)
                assert await page.evaluate(LEAST_CONTRAST) >= 4.5, (theme, route)
                assert await page.evaluate("document.documentElement.scrollWidth") == 390, route
        await press(page, "t")
        await page.reload()
        await drawn(page)
        assert await page.evaluate(ground) == grounds[0] != grounds[1]


@pytest.mark.parametrize("name", ["run-1", "run-1-regraded", "run-1-resumed"])
async def test_stored_runs_open(page, name):
    async with opened(page, [ROOT / "tests/stored" / name]):
        assert "not known" in await press(page, "3") + await drawn(page)
        await press(page, "4", "2", "j", "Enter")
        assert await page.locator(".turn").count() > 0


async def test_an_empty_a_killed_and_a_pruned_run(page, show, tmp_path):
    writer = recorded.start(tmp_path / "run", keep={"transcripts": "none"})
    async with show(writer.path) as text:
        assert "No episode has finished yet" in text
        await press(page, "2", "3", "4")
    recorded.add(writer, "eval-00000", [recorded.episode("eval-00000-000")])
    del writer
    await page.goto("about:blank")
    async with show(tmp_path / "run") as text:
        assert "Pass rate\n1.00" in text
        assert "was killed" in await page.inner_text(".notices")
        text = await visit(page, "episode/eval-00000-000")
        assert "[keep] removed its transcript" in text
        assert "pytest" in text


async def test_a_long_episode_opens_at_the_turn_that_is_wanted(page, tmp_path):
    writer = recorded.start(tmp_path)
    turns = [Turn(text=f"<{number}>") for number in range(350)]
    recorded.add(writer, "g", [recorded.episode("long", turns=turns)])
    async with opened(page, [tmp_path]):
        assert "<250>" not in await visit(page, "episode/long")
        await visit(page, "episode/long?turn=250")
        assert "<250>" in await page.inner_text(".turn.current")
        await page.click(".unfold")
        numbers = await page.locator(".turn-number").all_inner_texts()
        assert numbers == [str(number) for number in range(100, 300)]
        await visit(page, "episode/long?text=<349>")
        assert await page.inner_text("mark") == "<349>"
