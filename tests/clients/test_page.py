"""The built-in page: its controls, and what it says when a request fails."""

import re
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, Serve
from page_user import HeldReplies, box, converse, endless, note, notice, press, say, sent, write
from playwright.sync_api import Page, Route, expect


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
    expect(note(page)).to_have_text(re.compile(r"[1-9]\d* cached"))
    expect(note(page)).to_have_text(re.compile(r"^scripted .* at [\d.]+ tokens/s"))
    page.reload()
    expect(page.locator("#context")).to_contain_text("of 100 tokens")
    assert all(address.startswith(url) for address in fetched)


@pytest.mark.parametrize(("status", "advice"), [(0, "See that"), (401, "Type it"), (429, "Wait"), (503, "once it is")])
def test_a_failure_says_what_to_do_and_retry_sends_the_text(serve: Serve, page: Page, status: int, advice: str) -> None:
    page.goto(serve("scripted").url)
    page.route("**/chat/completions", lambda route: route.fulfill(status=status) if status else route.abort(), times=1)
    say(page, "hi")
    expect(notice(page)).to_contain_text(advice)
    expect(box(page)).to_have_value("hi")
    press(page, "Retry")
    expect(page.locator(".content")).to_have_text(["7🦀"])


def test_a_server_that_dies_in_a_reply_leaves_it_and_stale_figures(serve: Serve, page: Page, tmp_path: Path) -> None:
    server = serve(endless(tmp_path), "--slots", "1", "-c", "1024k")
    page.goto(server.url)
    say(page, "hi")
    expect(page.locator(".content")).to_contain_text("#######")
    server.process.kill()
    expect(notice(page)).to_contain_text("went away")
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
    assert len(box(page).input_value()) == 300_000 and sent(page, "hi") == ["hi"]


def test_only_stop_or_escape_ends_a_reply(serve: Serve, page: Page, tmp_path: Path) -> None:
    page.goto(serve(endless(tmp_path), "--slots", "1", "-c", "1024k").url)
    write(page, "hi")
    expect(page.get_by_label("Think", exact=True)).to_be_hidden()
    page.get_by_role("button", name="Send").dblclick()
    page.keyboard.press("Space")
    expect(box(page)).to_have_value(" ")
    expect(page.locator(".assistant .aside")).to_contain_text("Writing")

    waiting = page.context.new_page()
    waiting.goto(page.url)
    press(waiting, "New chat")
    say(waiting, "me too")
    expect(waiting.locator(".assistant .aside")).to_contain_text("Waiting")
    page.keyboard.press("Escape")
    expect(page.locator(".assistant .aside")).to_contain_text("Stopped")
    expect(waiting.locator(".assistant .aside")).to_contain_text("Writing")


@pytest.mark.parametrize(("width", "height"), [(320, 568), (390, 844), (667, 320)])
def test_a_small_screen_has_room_for_everything(serve: Serve, page: Page, width: int, height: int) -> None:
    page.set_viewport_size({"width": width, "height": height})
    page.goto(serve("scripted", "-c", "64", "--alias", "unsloth/Qwen3-30B-A3B-Instruct-2507-GGUF:Q4_K_M").url)
    say(page, "#" * 100)
    expect(notice(page)).to_be_visible()
    for selector in ["#model", "#think", "#clear", "#notice p", "#notice button", "#prompt", "#send"]:
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    picker, log = (page.locator(selector).bounding_box() for selector in ["#model", "#log"])
    assert picker and picker["width"] > 200 and log and log["height"] > height / 4


def test_the_box_grows_and_its_placeholder_is_readable_in_the_dark(serve: Serve, page: Page) -> None:
    page.emulate_media(color_scheme="dark")
    page.goto(serve("scripted").url)
    colour = box(page).evaluate("it => getComputedStyle(it, '::placeholder').color")
    # On Chromium's dark canvas, a grey of 126 has the contrast of 4.5 that WCAG asks for.
    assert min(map(int, re.findall(r"\d+", colour))) >= 126
    write(page, "a\n" * 4)
    assert box(page).evaluate("it => it.clientHeight >= it.scrollHeight && it.clientHeight > 100")


def test_a_wrong_key_is_named_and_the_right_one_clears_the_error(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted", "--api-key", "sesame").url)
    page.get_by_label("API key").fill("barley")
    press(page, "Use key")
    expect(page.get_by_role("status")).to_contain_text("That key is wrong")
    box(page).fill("hi")
    press(page, "Send")
    expect(notice(page)).to_contain_text("missing or wrong")

    page.get_by_label("API key").fill("sesame")
    press(page, "Use key")
    expect(notice(page)).to_contain_text("The key is accepted. Your message is still in the box.")
    expect(page.get_by_role("status")).to_be_hidden()
    press(page, "Retry")
    expect(page.locator(".content")).to_have_text(["7🦀"])
    expect(notice(page)).to_be_hidden()


def test_a_server_that_comes_back_is_announced_and_so_is_its_other_model(serve: Serve, page: Page) -> None:
    server = serve("scripted", "--alias", "old")
    page.goto(server.url)
    converse(page, "one")
    server.process.kill()
    server.process.wait()
    say(page, "two")
    expect(notice(page)).to_contain_text("could not be reached")
    expect(page.locator("#state")).to_contain_text("stale")

    serve("scripted", "--alias", "new", port=server.url.rsplit(":", 1)[1])
    expect(notice(page)).to_contain_text("The server is back.")
    expect(page.locator("#state")).to_be_empty()
    page.reload()
    expect(notice(page)).to_have_text("This chat's model, old, is no longer served. The next reply will be from new.")
    assert sent(page, "two") == ["one", "7🦀", "two"]
    expect(page.locator(".assistant .aside")).to_have_text([re.compile("^old"), re.compile("^new")])
    expect(notice(page)).to_be_hidden()


@pytest.mark.parametrize("ending", ["stop", "reload", "failure"])
def test_a_retry_that_gets_no_reply_brings_the_earlier_one_back(serve: Serve, page: Page, ending: str) -> None:
    page.goto(serve("scripted").url)
    reply = HeldReplies(page)
    say(page, "hi")
    reply.add("half")
    reply.fail()
    press(page, "Retry")
    expect(note(page)).to_contain_text("Waiting")
    {"stop": lambda: press(page, "Stop"), "reload": page.reload, "failure": reply.fail}[ending]()
    expect(page.locator(".content")).to_have_text(["half"])
    expect(note(page)).to_contain_text("Cut short")
    expect(box(page)).to_have_value("")


def test_a_reply_that_a_retry_replaced_is_kept(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted").url)
    reply = HeldReplies(page)
    say(page, "hi")
    reply.add("the first")
    reply.fail()
    press(page, "Retry")
    reply.add("the second")
    expect(page.locator(".content")).to_have_text(["the second"])
    press(page, "Stop")
    page.reload()
    for shown in ["the first", "the second", "the first"]:
        press(page, "Other reply")
        expect(page.locator(".content")).to_have_text([shown])
    assert sent(page, "more") == ["hi", "the first", "more"]


def test_a_reply_that_a_reload_cuts_is_kept_and_marked(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted").url)
    reply = HeldReplies(page)
    say(page, "hi")
    reply.add("half")
    expect(page.locator(".content")).to_have_text("half")
    page.reload()
    expect(page.locator(".content")).to_have_text("half")
    expect(note(page)).to_contain_text("Cut short")
    press(page, "Retry")
    expect(page.locator(".content")).to_have_text(["7🦀"])


@pytest.mark.parametrize("signs", [{"isComposing": True}, {"keyCode": 229}])
def test_the_enter_that_ends_a_composition_sends_nothing(serve: Serve, page: Page, signs: dict[str, int]) -> None:
    page.goto(serve("scripted").url)
    write(page, "你好")
    box(page).dispatch_event("keydown", {"key": "Enter"} | signs)
    expect(box(page)).to_have_value("你好")
    box(page).dispatch_event("keydown", {"key": "Enter"})
    expect(page.locator(".user")).to_have_text("你好")


def test_a_title_can_be_read_on_a_small_screen(serve: Serve, page: Page) -> None:
    page.set_viewport_size({"width": 320, "height": 568})
    page.goto(serve("scripted").url)
    title = "How do I keep a sourdough starter alive while I am away for three weeks?"
    converse(page, title)
    press(page, "Chats")
    button = page.get_by_role("button", name=title)
    assert button.evaluate("it => it.scrollWidth <= it.clientWidth && it.scrollHeight <= it.clientHeight")
    assert button.evaluate("it => it.clientWidth") > 240
    expect(page.get_by_role("button", name="Delete")).to_be_in_viewport(ratio=0.99)


def test_the_page_picks_among_all_models_and_shows_one_that_is_loading(
    serve: Serve, page: Page, tmp_path: Path
) -> None:
    for name in ["one", "two"]:
        shutil.copytree(ROOT / "fixtures/scripted", tmp_path / "models" / name)
    server = serve("--models", str(tmp_path / "models"))
    page.goto(server.url)
    expect(page.locator("#model option")).to_have_text(["one", "two"])
    expect(page.locator("#swapping")).to_have_text("No model is loaded.")

    held: list[Route] = []
    page.route("**/v1/chat/completions", lambda route: held.append(route))
    page.get_by_label("Model").select_option("two")
    write(page, "hi")
    press(page, "Send")
    expect(note(page)).to_have_text("two · Loading the model…")
    expect(page.locator("#swapping")).to_have_text("No model is loaded.")
    held[0].continue_()
    expect(page.locator(".content")).to_have_text("7🦀")
    expect(page.locator("#swapping")).to_have_text("Loaded: two.")
