"""The built-in page: how a reply is drawn, selected and copied."""

from conftest import Respell, Serve
from page_user import HeldReplies, clipboard, converse, press, say
from playwright.sync_api import Page, expect

MARKUP = '<img src="x" onerror="document.title = 1"><script>document.title = 2</script><b>bold</b>'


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
    assert clipboard(page) == code
    assert page.locator("a[href]").all_inner_texts() == ["good"] and page.locator("img").count() == 0


def test_a_reply_reads_as_written_and_can_be_seen_and_copied_raw(serve: Serve, respelled: Respell, page: Page) -> None:
    prose = r"2*3*4 = 24,  __init__, \(x\), C:\*.txt, f[i](x), &lt;"
    raw = f"{prose}\n\n**bold** 🦀"
    page.goto(serve(respelled({"7": raw.removesuffix("🦀")})).url)
    converse(page, "hi")
    expect(page.locator(".content strong")).to_have_text("bold")
    assert page.locator(".content p").first.inner_text() == prose
    press(page, "Copy reply")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert clipboard(page) == raw
    press(page, "Show raw")
    assert page.locator(".content").inner_text() == raw
    press(page, "Show formatted")
    expect(page.locator(".content strong")).to_have_text("bold")


def test_a_reply_is_copied_where_the_browser_offers_no_clipboard(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted").url)
    converse(page, "hi")
    page.evaluate("navigator.clipboard.writeText = undefined")
    press(page, "Copy reply")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert clipboard(page) == "7🦀"


def test_a_click_and_a_selection_last_while_the_reply_grows(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted").url)
    reply = HeldReplies(page)
    say(page, "hi")
    reply.add("```\ncode\n```\n\nfirst")
    page.get_by_role("button", name="Copy", exact=True).hover()
    page.mouse.down()
    reply.add(" second")
    expect(page.locator(".content p")).to_have_text("first second")
    page.mouse.up()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert clipboard(page) == "code\n"

    page.locator(".content p").dblclick(position={"x": 10, "y": 10})
    reply.add(" third\n\n" + "more\n\n" * 60 + "**last**")
    reply.end()
    expect(page.locator(".content strong")).to_have_text("last")
    assert page.evaluate("getSelection().toString()") == "first"
    expect(page.locator(".content p").first).to_be_in_viewport()


def test_a_reader_who_scrolls_up_a_little_is_left_there(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted").url)
    reply = HeldReplies(page)
    say(page, "hi")
    reply.add("line\n\n" * 60 + "**one**")
    expect(page.locator(".content strong")).to_be_in_viewport()
    log = page.locator("#log")
    top = log.evaluate("it => (it.scrollTop -= 10)")
    reply.add("\n\nline" * 60 + " **two**")
    reply.end()
    expect(page.locator(".content strong")).to_have_count(2)
    assert log.evaluate("it => it.scrollTop") == top
    say(page, "again")
    expect(page.locator(".user").last).to_be_in_viewport()


def test_a_reply_too_long_to_parse_is_shown_whole(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted").url)
    reply = HeldReplies(page)
    say(page, "hi")
    reply.add("**start**")
    expect(page.locator(".content strong")).to_have_text("start")
    reply.add(" word" * 14_000)
    expect(page.locator(".content")).to_have_text("start" + " word" * 14_000)
    reply.add(" end")
    expect(page.locator(".content")).to_have_text("start" + " word" * 14_000 + " end")
