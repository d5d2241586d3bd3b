"""The built-in page, in the Chromium that $CHROMIUM names or that is on the PATH."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from conftest import ROOT, Respell, Serve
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
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        faults: list[object] = []
        page.on("pageerror", lambda error: faults.append(error))
        yield page
        assert not faults


def press(page: Page, name: str) -> None:
    page.get_by_role("button", name=name, exact=True).click()


def write(page: Page, text: str) -> None:
    expect(page.locator("#context")).to_contain_text(" of ")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message").fill(text)


def say(page: Page, text: str) -> None:
    write(page, text)
    page.keyboard.press("Enter")


def converse(page: Page, *questions: str) -> None:
    for question in questions:
        say(page, question)
        expect(page.locator(".user").last).to_have_text(question)
        expect(page.locator(".assistant .aside").last).to_contain_text("in the reply")


def sent(page: Page, question: str) -> list[str]:
    """Asks, and returns the texts that the model is given."""
    with page.expect_request("**/chat/completions") as request:
        converse(page, question)
    return [message["content"] for message in json.loads(request.value.post_data or "")["messages"]]


def endless(folder: Path) -> str:
    """A model that thinks not at all, and writes `#` until its context is full."""
    shutil.copytree(ROOT / "fixtures/scripted", folder / "endless")
    (folder / "endless/chat_template.jinja").write_text("{% for it in messages %}{{ it.content }}{% endfor %}#")
    return str(folder / "endless")


def test_a_chat_behind_a_key_moves_the_bar_and_fetches_nothing_else(serve: Serve, page: Page) -> None:
    url = serve("scripted", "--api-key", "sesame", "--slots", "1", "-c", "100").url
    fetched: list[str] = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(url)
    page.get_by_label("API key").fill("sesame")
    press(page, "Use key")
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

    page.get_by_label("Think", exact=True).uncheck()
    say(page, "again")
    expect(page.locator(".content")).to_have_text(["7🦀", "ok END!"])
    expect(page.locator(".assistant .aside").last).to_have_text(re.compile(r"[1-9]\d* cached"))
    expect(page.locator(".assistant .aside").last).to_have_text(re.compile(r"^scripted .* at [\d.]+ tokens/s"))
    page.reload()
    expect(page.locator("#context")).to_contain_text("of 100 tokens")
    assert all(address.startswith(url) for address in fetched)


def test_markup_from_the_model_the_user_or_a_name_stays_text(serve: Serve, respelled: Respell, page: Page) -> None:
    page.goto(serve(respelled({"sum": MARKUP + "1", "7": MARKUP + "2"}), "--alias", MARKUP).url)
    expect(page.get_by_label("Model")).to_have_text(MARKUP)
    say(page, MARKUP)
    expect(page.locator(".content")).to_have_text(MARKUP + "2🦀")
    expect(page.locator("#log details div")).to_have_text(MARKUP + "1")
    expect(page.locator(".user")).to_have_text(MARKUP)
    assert page.locator("body img, body script, #log b").count() == 0 and page.title() == "tare"


def test_markdown_is_rendered_and_loads_nothing(serve: Serve, respelled: Respell, page: Page) -> None:
    code = "if a < b:\n    pass\n"
    links = "[bad](javascript:alert(1)) ![picture](/picture.png) [good](https://example.test/)"
    page.goto(serve(respelled({"7": f"```python\n{code}```\n\n|a|b|\n|-|-|\n|1|**2**|\n\n{links}\n\n"})).url)
    converse(page, "hi")
    expect(page.locator("td strong")).to_have_text("2")
    assert "monospace" in page.locator("pre").evaluate("it => getComputedStyle(it).fontFamily")
    expect(page.locator(".content p").last).to_have_text("🦀")
    press(page, "Copy")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == code
    assert page.locator("a[href]").all_inner_texts() == ["good"] and page.locator("img").count() == 0


def test_a_reload_and_going_back_keep_the_chat_the_draft_and_the_model(serve: Serve, page: Page) -> None:
    url = serve("scripted", "scripted", "--alias", "first", "--alias", "second").url
    page.goto(url)
    page.get_by_label("Model").select_option("second")
    converse(page, "one")
    write(page, "half a thought")
    page.reload()
    page.goto(f"{url}/health")
    page.go_back()
    expect(page.get_by_label("Message")).to_have_value("half a thought")
    expect(page.get_by_label("Model")).to_have_value("second")
    assert sent(page, "two") == ["one", "7🦀", "two"]


def test_a_chat_of_the_first_version_opens(serve: Serve, page: Page) -> None:
    turn = {"question": "one", "content": "*a*", "reasoning": "", "model": "gone", "note": "", "state": "whole"}
    settings = {"model": "gone", "think": True, "draft": "", "first": 0, "tokens": 9}
    chat = {"version": 1, "id": "1-2", "updated": 1, "turns": [turn]} | settings
    page.goto(serve("scripted").url)
    page.evaluate("chat => localStorage.setItem('tare.chat.1-2', JSON.stringify(chat))", chat)
    press(page, "Chats")
    press(page, "one")
    assert sent(page, "two") == ["one", "*a*", "two"]


def test_past_chats_are_listed_exported_and_deleted(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted").url)
    converse(page, "one")
    press(page, "New chat")
    assert sent(page, "two") == ["two"]
    press(page, "Chats")
    with page.expect_download() as download:
        page.get_by_role("button", name="Export").last.click()
    exported = json.loads(download.value.path().read_bytes())["messages"]
    assert exported == [{"role": "user", "content": "one"}, {"role": "assistant", "content": "7🦀"}]

    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").first.click()
    page.reload()
    press(page, "Chats")
    expect(page.locator("#chat-list li")).to_have_count(1)
    press(page, "one")
    expect(page.locator(".user")).to_have_text("one")


def test_a_text_that_is_too_long_stays_in_the_box(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted", "-c", "64").url)
    say(page, "#" * 100)
    expect(page.get_by_role("alert")).to_contain_text("tokens > 64 maximum")
    expect(page.get_by_label("Message")).to_have_value("#" * 100)
    assert sent(page, "hi") == ["hi"]


@pytest.mark.parametrize(("status", "advice"), [(0, "See that"), (401, "Type it"), (429, "Wait"), (503, "once it is")])
def test_a_failure_says_what_to_do_and_retry_sends_the_text(serve: Serve, page: Page, status: int, advice: str) -> None:
    page.goto(serve("scripted").url)
    page.route("**/chat/completions", lambda route: route.fulfill(status=status) if status else route.abort(), times=1)
    say(page, "hi")
    expect(page.get_by_role("alert")).to_contain_text(advice)
    expect(page.get_by_label("Message")).to_have_value("hi")
    press(page, "Retry")
    expect(page.locator(".content")).to_have_text(["7🦀"])


def test_a_server_that_dies_in_a_reply_leaves_it_and_stale_figures(serve: Serve, page: Page, tmp_path: Path) -> None:
    server = serve(endless(tmp_path), "--slots", "1", "-c", "1024k")
    page.goto(server.url)
    say(page, "hi")
    expect(page.locator(".content")).to_contain_text("#######")
    server.process.kill()
    expect(page.get_by_role("alert")).to_contain_text("went away")
    expect(page.locator("#state")).to_contain_text("stale")
    expect(page.locator(".content")).to_contain_text("#######")


def test_a_stop_before_the_first_token_takes_the_message_back(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted", "--slots", "1", "-c", "1024k").url)
    say(page, "#" * 300_000)
    expect(page.locator(".assistant .aside")).to_contain_text("Reading the prompt")
    expect(page.locator("#load")).to_contain_text("1 of 1 slots busy")
    press(page, "Stop")
    expect(page.locator("article")).to_have_count(0)
    expect(page.locator("#load")).to_contain_text("0 of 1 slots busy")
    assert len(page.get_by_label("Message").input_value()) == 300_000 and sent(page, "hi") == ["hi"]


def test_only_stop_or_escape_ends_a_reply(serve: Serve, page: Page, tmp_path: Path) -> None:
    page.goto(serve(endless(tmp_path), "--slots", "1", "-c", "1024k").url)
    write(page, "hi")
    expect(page.get_by_label("Think", exact=True)).to_be_hidden()
    page.get_by_role("button", name="Send").dblclick()
    page.keyboard.press("Space")
    expect(page.get_by_label("Message")).to_have_value(" ")
    expect(page.locator(".assistant .aside")).to_contain_text("Writing")

    waiting = page.context.new_page()
    waiting.goto(page.url)
    press(waiting, "New chat")
    say(waiting, "me too")
    expect(waiting.locator(".assistant .aside")).to_contain_text("Waiting")
    page.keyboard.press("Escape")
    expect(page.locator(".assistant .aside")).to_contain_text("Stopped")
    expect(waiting.locator(".assistant .aside")).to_contain_text("Writing")


def test_a_full_context_shows_and_has_a_way_on(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted", "-c", "128").url)
    converse(page, "a" * 35, "b" * 35)
    expect(page.locator("#context")).to_have_text("This chat: 102 of 128 tokens.")
    say(page, "c" * 30)
    expect(page.get_by_role("alert")).to_contain_text("outgrown")
    with page.expect_request("**/chat/completions") as request:
        press(page, "Leave out the oldest turns")
    assert json.loads(request.value.post_data or "")["messages"][0]["content"] == "b" * 35
    expect(page.locator(".content")).to_have_text(["7🦀"] * 3)
    expect(page.locator(".left-out .user")).to_have_text("a" * 35)


@pytest.mark.parametrize(("width", "height"), [(320, 568), (390, 844), (667, 320)])
def test_a_small_screen_has_room_for_everything(serve: Serve, page: Page, width: int, height: int) -> None:
    page.set_viewport_size({"width": width, "height": height})
    page.goto(serve("scripted", "-c", "64", "--alias", "unsloth/Qwen3-30B-A3B-Instruct-2507-GGUF:Q4_K_M").url)
    say(page, "#" * 100)
    expect(page.get_by_role("alert")).to_be_visible()
    for selector in ["#model", "#think", "#clear", "#notice p", "#notice button", "#prompt", "#send"]:
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    picker, log = (page.locator(selector).bounding_box() for selector in ["#model", "#log"])
    assert picker and picker["width"] > 200 and log and log["height"] > height / 4


def test_the_box_grows_and_its_placeholder_is_readable_in_the_dark(serve: Serve, page: Page) -> None:
    page.emulate_media(color_scheme="dark")
    page.goto(serve("scripted").url)
    box = page.get_by_label("Message")
    colour = box.evaluate("it => getComputedStyle(it, '::placeholder').color")
    # On Chromium's dark canvas, a grey of 126 has the contrast of 4.5 that WCAG asks for.
    assert min(map(int, re.findall(r"\d+", colour))) >= 126
    write(page, "a\n" * 4)
    assert box.evaluate("it => it.clientHeight >= it.scrollHeight && it.clientHeight > 100")
