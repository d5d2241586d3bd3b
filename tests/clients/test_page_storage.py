"""The built-in page: what the browser keeps, for one tab and for two."""

import json
import re
from pathlib import Path

import pytest
from conftest import Serve
from page_user import (
    HeldReplies,
    box,
    converse,
    endless,
    note,
    notice,
    press,
    say,
    second_tab,
    sent,
    store_version_1,
    write,
)
from playwright.sync_api import Page, expect

FILL_STORAGE = """() => {
  let filler = "";
  for (let size = 2 ** 23; size >= 1; size /= 2) {
    try {
      localStorage.setItem("filler", filler + "x".repeat(size));
      filler += "x".repeat(size);
    } catch {}
  }
}"""


def stored(page: Page) -> str:
    return page.evaluate("JSON.stringify(localStorage)")


def expect_chat(tabs: list[Page], texts: list[str], draft: str = "") -> None:
    """Each tab shows these questions and replies, and no notice."""
    for tab in tabs:
        expect(tab.locator(".user, .content")).to_have_text(texts)
        expect(box(tab)).to_have_value(draft)
        expect(notice(tab)).to_be_hidden()


def test_a_reload_and_going_back_keep_the_chat_the_draft_and_the_model(serve: Serve, page: Page) -> None:
    url = serve("scripted", "scripted", "--alias", "first", "--alias", "second").url
    page.goto(url)
    page.get_by_label("Model").select_option("second")
    converse(page, "one")
    write(page, "half a thought")
    page.reload()
    page.goto(f"{url}/health")
    page.go_back()
    expect(box(page)).to_have_value("half a thought")
    expect(page.get_by_label("Model")).to_have_value("second")
    assert sent(page, "two") == ["one", "7🦀", "two"]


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


@pytest.mark.parametrize("is_full", [False, True])
def test_a_chat_of_version_1_opens_whole(serve: Serve, page: Page, is_full: bool) -> None:
    page.goto(serve("scripted", "scripted", "--alias", "first", "--alias", "second").url)
    text = store_version_1(page, "c", "whole")
    if is_full:
        page.evaluate(FILL_STORAGE)
    page.reload()
    expect_chat([page], ["one", "a", "two", "b", "three", "c"], "half")
    expect(page.locator("#context")).to_contain_text("This chat: 9 of")
    expect(page.get_by_label("Model")).to_have_value("second")
    expect(page.get_by_label("Think", exact=True)).not_to_be_checked()
    expect(page.locator("#log details div")).to_have_text(["", "hmm", ""])
    expect(page.locator(".aside").nth(1)).to_have_text("m · noted · Cut short: the context was full")
    expect(page.locator(".left-out .user")).to_have_text("one")
    assert sent(page, "four") == ["two", "b", "three", "c", "four"]
    assert page.evaluate("localStorage['tare.chat.1-2']") == text


def test_a_chat_of_version_1_can_be_retried_carried_on_and_deleted(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted", "--alias", "second").url)
    store_version_1(page, "c", "open")
    page.reload()
    expect(note(page)).to_contain_text("Cut short")
    press(page, "Retry")
    converse(page, "four")
    page.reload()
    expect_chat([page], ["one", "a", "two", "b", "three", "ok END!", "four", "ok END!"])
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Chats")
    press(page, "Delete")
    assert not re.search(r"\b1-2\b", stored(page))


def test_a_question_of_version_1_that_got_no_reply_is_undone(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted").url)
    store_version_1(page, "", "open", first=2)
    page.reload()
    expect(box(page)).to_have_value("three\n\nhalf")
    assert sent(page, "three") == ["one", "*a*", "two", "b", "three"]


def test_a_damaged_chat_or_a_later_version_is_passed_over_and_kept(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted").url)
    others = {"tare.chat.a": "{", "tare.chat.b": '{"version": 1, "turns": 7}', "tare.chat.c": '{"version": 99}'}
    page.evaluate("others => Object.assign(localStorage, others, {'tare.current': 'c'})", others)
    page.reload()
    converse(page, "one")
    press(page, "Chats")
    expect(page.locator("#chat-list li")).to_have_count(1)
    assert others.items() <= json.loads(stored(page)).items()


def test_a_question_in_one_tab_waits_for_the_reply_in_another(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted").url)
    reply = HeldReplies(page)
    say(page, "one")
    reply.add("first")
    other = second_tab(page)
    box(other).press_sequentially("two")
    reply.add(" half")
    expect_chat([page, other], ["one", "first half"], "two")
    box(other).press("Enter")
    expect(notice(other)).to_contain_text("still being written")

    reply.add(", second half")
    reply.end()
    expect_chat([page, other], ["one", "first half, second half"], "two")
    assert sent(other, "two") == ["one", "first half, second half", "two"]
    expect_chat([page, other, second_tab(page)], ["one", "first half, second half", "two", "7🦀"])


def test_two_tabs_that_ask_before_either_hears_of_the_other_keep_both_turns(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted").url)
    converse(page, "one")
    other = page.context.new_page()
    other.add_init_script("addEventListener('storage', (event) => window.isDeaf && event.stopImmediatePropagation())")
    other.goto(page.url)
    write(other, "from the other")
    expect(box(page)).to_have_value("from the other")
    other.evaluate("window.isDeaf = true")
    converse(page, "from the first")
    press(other, "Send")
    for tab in [page, second_tab(page)]:
        expect(tab.locator(".content")).to_have_text(["7🦀"] * 3)
        assert sorted(tab.locator(".user").all_inner_texts()) == ["from the first", "from the other", "one"]


def test_either_tab_can_stop_a_reply(serve: Serve, page: Page, tmp_path: Path) -> None:
    page.goto(serve(endless(tmp_path), "--slots", "1", "-c", "1024k").url)
    say(page, "hi")
    other = second_tab(page)
    expect(other.locator(".content")).to_contain_text("#######")
    press(other, "Stop")
    expect(note(page)).to_contain_text("Stopped")
    expect(note(other)).to_contain_text("Stopped")
    expect(page.locator("#load")).to_contain_text("0 of 1 slots busy")
    expect_chat([page, other], ["hi", max(re.findall("#+", stored(page)), key=len)])


@pytest.mark.parametrize("written", ["", "half"])
def test_a_turn_whose_tab_died_is_ended_by_another(serve: Serve, page: Page, written: str) -> None:
    page.add_init_script("addEventListener('pagehide', (event) => event.stopImmediatePropagation())")
    page.goto(serve("scripted").url)
    reply = HeldReplies(page)
    say(page, "hi")
    reply.add(written)
    others = [second_tab(page), second_tab(page)]
    expect_chat(others, ["hi", written])
    page.close()
    for other in others:
        expect(other.get_by_role("button", name="Stop")).to_be_hidden()
        expect(other.locator(".content")).to_have_text([written] if written else [])
        expect(box(other)).to_have_value("" if written else "hi")


def test_an_open_list_follows_another_tab_and_opens_the_chat_as_it_is_now(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted").url)
    converse(page, "one")
    other = second_tab(page)
    press(page, "New chat")
    press(page, "Chats")
    converse(other, "two")
    write(other, "half")
    press(page, "one")
    expect_chat([page, other], ["one", "7🦀", "two", "7🦀"], "half")

    converse(other, "three")
    expect(page.locator(".user")).to_have_count(3)
    page.on("dialog", lambda dialog: pytest.fail(dialog.message))
    press(page, "New chat")
    press(page, "Chats")
    press(other, "New chat")
    converse(other, "another")
    expect(page.locator("#chat-list button:first-child")).to_have_text(["another", "one"])


def test_a_chat_that_one_tab_deletes_while_another_writes_in_it_stays_deleted(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted").url)
    reply = HeldReplies(page)
    say(page, "secret")
    reply.add("secret reply")
    other = second_tab(page)
    other.on("dialog", lambda dialog: dialog.accept())
    press(other, "Chats")
    press(other, "Delete")
    expect(notice(page)).to_contain_text("deleted in another tab")
    expect(page.locator("article")).to_have_count(0)
    write(page, "new")
    expect(other.locator("#chat-list button:first-child")).to_have_text(["new"])
    page.reload()
    expect_chat([page], [], "new")
    assert "secret" not in stored(page)


def test_a_chat_that_finds_no_room_is_held_and_is_kept_once_there_is(serve: Serve, page: Page) -> None:
    page.goto(serve("scripted").url)
    write(page, "old " * 2000)
    press(page, "New chat")
    page.evaluate(FILL_STORAGE)
    converse(page, "one")
    expect(notice(page)).to_contain_text("no room to keep this chat")
    press(page, "New chat")
    expect(notice(page)).to_contain_text("no room to keep an earlier chat")
    with page.expect_event("dialog") as leaving:
        page.close(run_before_unload=True)
    leaving.value.dismiss()

    page.on("dialog", lambda dialog: dialog.accept())
    notice(page).get_by_role("button", name="Chats").click()
    page.locator("#chat-list li", has_text="old").get_by_role("button", name="Delete").click()
    press(page, "one")
    expect_chat([page, second_tab(page)], ["one", "7🦀"])


def test_a_browser_that_keeps_nothing_can_still_chat(serve: Serve, page: Page) -> None:
    for name in ["localStorage", "sessionStorage"]:
        page.add_init_script(f"Object.defineProperty(window, '{name}', {{ get() {{ throw new Error('denied') }} }})")
    page.goto(serve("scripted").url)
    converse(page, "one")
    assert sent(page, "two") == ["one", "7🦀", "two"]
    expect(notice(page)).to_contain_text("no room")
