"""What a user does on the built-in page, and a reply that comes at a test's own pace."""

import json
import shutil
from pathlib import Path

from conftest import ROOT
from playwright.sync_api import Locator, Page, expect

expect.set_options(timeout=120_000)

HOLD_REPLIES = """() => {
  const real = fetch;
  window.fetch = async (address, options) => {
    if (!String(address).endsWith("/chat/completions")) return real(address, options);
    const body = new ReadableStream({ start: (stream) => (window.heldReply = stream) });
    const stream = heldReply;
    options.signal.addEventListener("abort", () => stream.error(options.signal.reason));
    return new Response(body.pipeThrough(new TextEncoderStream()));
  };
}"""


class HeldReplies:
    """Until the page is reloaded, each of its replies is written by the test."""

    def __init__(self, page: Page) -> None:
        self.page = page
        page.evaluate(HOLD_REPLIES)

    def add(self, text: str) -> None:
        self._send(json.dumps({"choices": [{"delta": {"content": text}, "finish_reason": None}]}))

    def end(self) -> None:
        self._send("[DONE]")

    def fail(self) -> None:
        self.page.evaluate("heldReply.close()")

    def _send(self, data: str) -> None:
        self.page.evaluate("line => heldReply.enqueue(line)", f"data: {data}\n\n")


def box(page: Page) -> Locator:
    return page.get_by_label("Message")


def notice(page: Page) -> Locator:
    return page.get_by_role("alert")


def note(page: Page) -> Locator:
    """What stands under the last reply."""
    return page.locator(".assistant .aside").last


def clipboard(page: Page) -> str:
    return page.evaluate("navigator.clipboard.readText()")


def press(page: Page, name: str) -> None:
    page.get_by_role("button", name=name, exact=True).click()


def write(page: Page, text: str) -> None:
    expect(page.locator("#context")).to_contain_text(" of ")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    box(page).fill(text)


def say(page: Page, text: str) -> None:
    write(page, text)
    page.keyboard.press("Enter")


def converse(page: Page, *questions: str) -> None:
    for question in questions:
        say(page, question)
        expect(page.locator(".user").last).to_have_text(question)
        expect(note(page)).to_contain_text("in the reply")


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


def second_tab(page: Page) -> Page:
    other = page.context.new_page()
    other.goto(page.url)
    return other


def store_version_1(page: Page, last_reply: str, last_state: str, first: int = 1) -> str:
    """Leaves a chat as the first version of the page did, and returns its text."""
    rows = [("one", "*a*", "", "whole"), ("two", "b", "hmm", "full"), ("three", last_reply, "", last_state)]
    turns = [
        {"question": asked, "content": said, "reasoning": thought, "model": "m", "note": "noted", "state": state}
        for asked, said, thought, state in rows
    ]
    settings = {"model": "second", "think": False, "draft": "half", "first": first, "tokens": 9}
    text = json.dumps({"version": 1, "id": "1-2", "updated": 1, "turns": turns} | settings)
    page.evaluate("text => Object.assign(localStorage, {'tare.chat.1-2': text, 'tare.current': '1-2'})", text)
    return text
