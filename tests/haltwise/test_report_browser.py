"""The report in headless Chromium. `HALTWISE_CHROMIUM` names one that is not on the PATH."""

import os
import shutil
from importlib.util import find_spec

import pytest

from haltwise.report import render
from tests.haltwise import report_samples as samples
from tests.states.diagram_samples import HOSTILE

CHROMIUM = shutil.which(os.environ.get("HALTWISE_CHROMIUM", "chromium"))
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

pytestmark = pytest.mark.skipif(
    not ((CHROMIUM and find_spec("playwright")) or os.environ.get("CI")),
    reason="needs chromium on the PATH, and playwright from the dev extra",
)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a sample's report, and holds it to loading nothing else and logging nothing."""
    page, file = browser.new_page(viewport={"width": 1400, "height": 900}), tmp_path / "r.html"
    requests, problems = [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(problem))

    def show(sample, thread_id="t"):
        file.write_text(render(sample.thread, thread_id), encoding="utf-8")
        page.goto(file.as_uri())
        return page

    show.problems = problems
    yield show
    page.close()
    assert (requests, problems) == ([file.as_uri()], [])


def boxes(page, mark):
    return page.locator(f"#figure .box.{mark} .title").all_text_contents()


def in_view(page):
    row = page.locator("#steps [aria-selected]").bounding_box()
    frame = page.locator("#steps").bounding_box()
    return frame["y"] <= row["y"] <= frame["y"] + frame["height"] - row["height"]


def test_a_report_opens_on_the_ending_with_the_whole_path(show):
    page = show(samples.refund())
    assert page.inner_text("#ending .badge") == "Completed"
    assert boxes(page, "taken") == ["input guardrails", "identify", "verified", "refunded"]
    assert "A-17: kettle, $42.00" in page.inner_text("#conversation")
    gauge, used = (page.locator(each).first.bounding_box() for each in (".gauge", ".gauge i"))
    assert used["width"] / gauge["width"] == pytest.approx(0.4, abs=0.01)


def test_keys_step_through_the_run_and_stop_at_its_ends(show):
    page = show(samples.refund())
    for key in ("Home", "ArrowLeft", "ArrowRight", "ArrowRight", "j"):
        page.keyboard.press(key)
    assert page.inner_text("#detail h3") == "verify returned"
    assert boxes(page, "now") == ["verified"]
    assert "refunded" not in boxes(page, "taken")
    assert page.locator("#figure .arrow.now").all_text_contents() == ["verifywhen is_known"]
    for key in ("End", "ArrowRight"):
        page.keyboard.press(key)
    assert page.inner_text("#count") == "10 / 10"


def test_the_mouse_steps_by_row_button_slider_and_state(show):
    page = show(samples.refund())
    page.click("#steps >> text=find_order returned")
    assert page.inner_text("#count") == "6 / 10"
    page.click("#back")
    assert "A-17" in page.inner_text("#detail")
    page.fill("#slider", "0")
    assert page.inner_text("#detail h3") == "Prompt"
    page.click("#figure .title:text-is('refunded')")
    assert page.inner_text("#detail h3") == "refund returned"
    page.check("#phases")
    assert boxes(page, "now") == ["refunded", "llm_step"]


def test_a_tripped_run_shows_the_winner_the_loser_and_where_it_stopped(show):
    page = show(samples.tripped())
    assert page.inner_text("#ending h3") == "InputGuardrailTripwireTriggered"
    assert "The provider is overloaded." in page.inner_text("#ending .lost")
    assert boxes(page, "stopped") == ["llm_step"]


def test_branches_that_run_at_once_are_current_at_once(show):
    page = show(samples.nested())
    page.click("#steps >> text=writer replied")
    assert boxes(page, "now") == ["edit", "check", "legal", "style"]


def test_each_prompt_has_its_own_tab(show):
    page = show(samples.conversation())
    assert page.inner_text("#ending .badge") == "Paused"
    page.click("#prompts >> text=Pay my invoice.")
    assert page.inner_text("#ending .badge") == "Completed"
    assert "support hands off to billing" in page.inner_text("#conversation")


def test_markup_and_escapes_stay_text(show):
    page = show(samples.hostile(), HOSTILE[0])
    assert page.inner_text("h1").startswith(HOSTILE[0])
    for region in ("#ending", "#conversation", "#detail"):
        assert "</script><img src=x onerror=" in page.text_content(region)
    assert r"\x1b[31mred" in page.text_content("#conversation")
    assert page.locator("img").count() == 0
    assert not set(page.text_content("main")) & set("\x1b\x07\x9b\u202e")


def test_the_pages_policy_refuses_any_other_script(show):
    page = show(samples.refund())
    assert "default-src 'none'" in page.get_attribute("meta[http-equiv]", "content")
    with page.expect_console_message():
        page.evaluate("""() => {
            const script = document.createElement("script");
            script.textContent = "window.ran = true";
            document.body.append(script);
        }""")
    assert page.evaluate("() => window.ran") is None
    assert "Content Security Policy" in show.problems.pop().text


def test_a_long_run_keeps_the_current_step_in_view(show):
    page = show(samples.long(1000))
    assert page.inner_text("#count") == "2001 / 2001" and in_view(page)
    page.fill("#slider", "1000")
    assert "found 500" in page.inner_text("#detail") and in_view(page)
