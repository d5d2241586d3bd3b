"""The built-in page: a chat against the model's context."""

import json
import re
from pathlib import Path

import pytest
from conftest import Serve
from page_user import HeldReplies, box, converse, endless, note, notice, press, say, sent, write
from playwright.sync_api import Page, expect


def test_a_text_that_is_too_long_stays_in_the_box(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted", "-c", "64").url)
    say(page, "#" * 100)
    expect(notice(page)).to_contain_text("tokens > 64 maximum")
    expect(box(page)).to_have_value("#" * 100)
    assert sent(page, "hi") == ["hi"]


def test_a_full_context_shows_and_has_a_way_on(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted", "-c", "128").url)
    converse(page, "a" * 35, "b" * 35)
    expect(page.locator("#context")).to_have_text("This chat: 102 of 128 tokens.")
    say(page, "c" * 30)
    expect(notice(page)).to_contain_text("outgrown")
    with page.expect_request("**/chat/completions") as request:
        press(page, "Leave out the oldest turns")
    assert json.loads(request.value.post_data or "")["messages"][0]["content"] == "b" * 35
    expect(page.locator(".content")).to_have_text(["7🦀"] * 3)
    expect(page.locator(".left-out .user")).to_have_text("a" * 35)


def outgrow(page: Page) -> None:
    """In a context of 128 tokens."""
    converse(page, "a" * 35, "b" * 35)
    say(page, "c" * 30)
    expect(notice(page)).to_contain_text("outgrown")


@pytest.mark.parametrize("length", [200, 200_000])
def test_a_text_that_is_too_long_by_itself_costs_no_turn(serve: Serve, page: Page, length: int) -> None:
    page.goto(serve("scripted", "-c", "128", "--max-body", "100k").url)
    converse(page, "one")
    say(page, "#" * length)
    expect(notice(page)).to_contain_text("Shorten the text")
    expect(notice(page).get_by_role("button")).to_have_text(["Retry"])
    assert sent(page, "two") == ["one", "7🦀", "two"]


def test_turns_stay_in_if_the_text_has_grown_too_long_since_the_offer(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted", "-c", "128").url)
    outgrow(page)
    write(page, "#" * 200)
    press(page, "Leave out the oldest turns")
    expect(notice(page)).to_contain_text("Shorten the text")
    expect(page.locator(".left-out")).to_have_count(0)


def test_turns_stay_in_if_no_reply_comes_without_them(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted", "-c", "128").url)
    outgrow(page)
    HeldReplies(page)
    press(page, "Leave out the oldest turns")
    expect(page.locator(".left-out")).to_have_count(1)
    press(page, "Stop")
    expect(page.locator(".left-out")).to_have_count(0)
    expect(page.locator("#context")).to_have_text("This chat: 102 of 128 tokens.")


def test_enough_turns_are_left_out_at_once_and_they_can_be_put_back(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted", "-c", "128").url)
    converse(page, "a", "b" * 60)
    say(page, "c" * 70)
    press(page, "Leave out the oldest turns")
    expect(page.locator(".content")).to_have_text(["7🦀"] * 3)
    expect(note(page)).to_contain_text("in the reply")
    page.reload()
    expect(page.locator(".left-out")).to_have_count(2)

    press(page, "Put them back")
    expect(page.locator(".left-out")).to_have_count(0)
    expect(page.locator("#context")).to_have_text("This chat: 128 of 128 tokens.")
    with page.expect_request("**/chat/completions") as request:
        say(page, "d")
    assert json.loads(request.value.post_data or "")["messages"][0]["content"] == "a"


def test_the_count_follows_a_reply_and_lasts_after_a_stop(serve: Serve, page: Page, tmp_path: Path) -> None:
    page.goto(serve(endless(tmp_path), "--slots", "1", "-c", "1024k").url)
    say(page, "a")
    expect(page.locator("#context")).to_have_text(re.compile(r": [\d,]{3,} of"))
    press(page, "Stop")
    page.reload()
    expect(note(page)).to_contain_text("Stopped")
    # The prompt is `a#`, and each `#` of the reply is a token.
    written = len(page.locator(".content").text_content() or "")
    expect(page.locator("#context")).to_contain_text(f": {2 + written:,} of")


def test_a_reply_that_filled_the_context_is_marked_after_a_reload(serve: Serve, page: Page, tmp_path: Path) -> None:
    page.goto(serve(endless(tmp_path), "-c", "64").url)
    converse(page, "hi")
    page.reload()
    expect(note(page)).to_contain_text("Cut short: the context was full")
    expect(notice(page)).to_contain_text("The context is full")
