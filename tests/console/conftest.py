"""Headless Chromium against a real hub."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.console.browser import require
from tests.support.hubs import running_hub

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright is open, its thread can run no other event loop."""
    require(CHROMIUM, "THE CONSOLE WAS NOT TESTED: there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def page(browser):
    expect.set_options(timeout=30_000)
    with browser.new_context() as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or problems.append(sent.url))
        yield page
        assert not problems and page.locator("main img").count() == 0


@pytest.fixture(scope="module")
def shared_hub(base, tmp_path_factory):
    with running_hub(base, tmp_path_factory.mktemp("data")) as client:
        yield client


@pytest.fixture
def hub(shared_hub):
    """Empty for each test."""
    yield shared_hub
    shared_hub.puppet.before_step = None
    for kind, key in (("evals", "id"), ("adapters", "name")):
        for entry in shared_hub.ok("GET", f"/admin/{kind}")["data"]:
            shared_hub.ok("DELETE", f"/admin/{kind}/{entry[key]}")
