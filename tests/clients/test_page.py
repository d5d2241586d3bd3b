"""The built-in page, in the Chromium that $CHROMIUM names or that is on the PATH."""

import os
import re
import shutil
from collections.abc import Iterator

import pytest
from conftest import Respell, Serve
from playwright.sync_api import Browser, Page, expect, sync_playwright

MARKUP = '<img src="x" onerror="document.title = 1"><script>document.title = 2</script><b>bold</b>'
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "install Chromium, or name it in $CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    with browser.new_context(http_credentials={"username": "anyone", "password": "sesame"}) as context:
        yield context.new_page()


def say(page: Page, text: str) -> None:
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_chat_behind_a_key_moves_the_bar_and_fetches_nothing_else(serve: Serve, page: Page) -> None:
    url = serve("scripted", "--api-key", "sesame", "--slots", "1", "-c", "100").url
    fetched: list[str] = []
    faults: list[object] = []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.goto(url)
    # Two pages of 64 tokens, of 2 heads of 32 keys and 32 values, in f16.
    expect(page.locator("#reserved")).to_have_text("32.8 kB")
    expect(page.locator("#used")).to_have_text("0 B")

    say(page, "hi")
    expect(page.locator(".content")).to_have_text("7🦀")
    page.get_by_text("Thinking").click()
    expect(page.get_by_text("sum", exact=True)).to_be_visible()
    expect(page.locator("#used")).to_have_text(re.compile("kB"))
    bar = page.locator("#used-bar").bounding_box()
    assert bar and bar["width"] > 10

    page.get_by_label("Think").uncheck()
    say(page, "again")
    expect(page.locator(".content")).to_have_text(["7🦀", "ok END!"])
    expect(page.locator(".assistant .aside").last).to_have_text(re.compile(r"[1-9]\d* cached"))
    assert not faults and all(address.startswith(url) for address in fetched)


def test_markup_from_the_model_the_user_or_a_name_stays_text(serve: Serve, respelled: Respell, page: Page) -> None:
    page.goto(serve(respelled({"sum": MARKUP + "1", "7": MARKUP + "2"}), "--alias", MARKUP).url)
    expect(page.get_by_label("Model")).to_have_text(MARKUP)
    say(page, MARKUP)
    expect(page.locator(".content")).to_have_text(MARKUP + "2🦀")
    expect(page.locator("details div")).to_have_text(MARKUP + "1")
    expect(page.locator(".user")).to_have_text(MARKUP)
    assert page.locator("body img, body script, #log b").count() == 0 and page.title() == "tare"


def test_a_refusal_is_shown_and_the_chat_goes_on(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted", "-c", "64").url)
    say(page, "#" * 100)
    expect(page.locator(".error")).to_contain_text("tokens > 64 maximum")
    say(page, "hi")
    expect(page.locator(".content").last).to_have_text("7🦀")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)


def test_stop_frees_the_slot(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted", "--slots", "1", "-c", "1024k").url)
    say(page, "#" * 500_000)
    expect(page.locator("#load")).to_contain_text("1 of 1 slots busy")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant .aside")).to_have_text("Stopped")
    expect(page.locator("#load")).to_contain_text("0 of 1 slots busy")
