"""The console's main flows, in headless Chromium against a real hub."""

import json
import os
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.hubs import running_hub, saying

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "<img src=x onerror=alert(1)>"
pytestmark = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("CI"), reason="THE CONSOLE WAS NOT TESTED: there is no chromium on PATH"
)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = [*QUIET, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def page(browser):
    expect.set_options(timeout=30_000)
    with browser.new_context() as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or problems.append(sent.url))
        yield page
        assert not problems and page.locator("main img").count() == 0


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_add_by_path_and_by_drop_then_promote_roll_back_edit_and_delete(page, hub, adapters, expected, tmp_path):
    page.goto(hub.url)
    expect(page.get_by_text("No adapters yet")).to_be_visible()
    button(page, "Add adapter").press("Enter")
    page.keyboard.type("team/a")
    page.keyboard.press("Tab")
    page.keyboard.type("/no/such/folder\n")
    expect(page.get_by_role("alert").filter(has_text="There is no folder")).to_be_visible()
    page.get_by_label("Folder on the server").fill(str(adapters[0]))
    page.keyboard.press("Enter")
    expect(page.get_by_text("28 applied of 28 found")).to_be_visible()

    with open(shutil.make_archive(tmp_path / "second", "zip", adapters[1]), "rb") as archive:
        script = "b => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(b)], 'a.zip')); return d }"
        page.dispatch_event("main", "drop", {"dataTransfer": page.evaluate_handle(script, list(archive.read()))})
    page.get_by_label("Name, as requests will give it").fill("team/a")
    button(page, "Add").click()
    button(page, "Promote version 1").click()
    expect(button(page, "Promote version 2")).to_be_visible()
    assert hub.scores("team/a") == expected[0]
    button(page, "Roll back").click()
    expect(button(page, "Promote version 1")).to_be_visible()

    button(page, "Set alias").click()
    page.keyboard.type("local\n")
    expect(page.get_by_role("cell").get_by_text("local")).to_be_visible()
    page.get_by_label("Think policy", exact=False).first.select_option("empty")
    button(page, "Save settings").click()
    expect(page.get_by_text("Settings saved.")).to_be_visible()
    assert hub.scores("local") == expected[1] and hub.prompt(model="local")["prompt"].endswith("</think>\n\n")
    button(page, "Delete").click()
    button(page, "Delete for good").click()
    expect(page.get_by_text("No adapters yet")).to_be_visible()


def test_one_prompt_streams_side_by_side_and_model_output_stays_text(page, hub, adapters):
    hub.add("a", adapters[0], system="Own line.")
    page.goto(f"{hub.url}/#compare")
    with saying(hub, MARKUP):
        page.get_by_label("Prompt", exact=True).fill("hello")
        page.keyboard.press("Control+Enter")
        expect(page.locator(".answer")).to_have_text([MARKUP, MARKUP])
    column = page.get_by_role("region", name="a", exact=True)
    column.get_by_text("Rendered prompt").click()
    expect(column.locator("details pre")).to_contain_text("<|im_start|>system\nOwn line.")


def test_an_evaluation_is_started_plotted_and_shown_as_diffs(page, hub, adapters, tmp_path):
    for step, source in enumerate(adapters, 1):
        shutil.copytree(source, tmp_path / "run" / f"checkpoint-{step * 10}")
    hub.add("a", tmp_path / "run", checkpoints="all")
    page.goto(f"{hub.url}/#evaluations")
    button(page, "New evaluation").click()
    page.get_by_label("Most tokens").fill("6")
    rows = json.dumps({"prompt": MARKUP, "completion": "hello"})
    for content in (rows + "\n{}", rows):
        page.get_by_label("Data").set_input_files(
            {"name": "rows.jsonl", "mimeType": "text/plain", "buffer": content.encode()}
        )
        button(page, "Start").click()
        expect(page.get_by_text("line 2: it has no prompt" if "{}" in content else "lowest loss")).to_be_visible()
    expect(page.get_by_role("img", name="Loss").locator("circle")).to_have_count(3)
    expect(page.locator(".changed ins").first).to_be_visible()
    with page.expect_download() as download:
        button(page, "CSV").click()
    assert MARKUP in download.value.path().read_text()


def test_the_key_is_asked_for_and_live_figures_move_in_either_theme(page, base, tmp_path):
    with running_hub(base, tmp_path, "open sesame", admin_key="open sesame") as hub:
        page.goto(f"{hub.url}/#live")
        page.get_by_label("Admin key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("--admin-key")
        page.get_by_label("Admin key").fill("open sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_text("0 running")).to_be_visible()
        hub.puppet.before_step = lambda _: time.sleep(0.05)
        with hub.stream("POST", "/completion", json={"prompt": "a", "stream": True, "ignore_eos": True}):
            expect(page.get_by_text("1 running")).to_be_visible()
        button(page, "Dark").click()
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 17, 23)")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
