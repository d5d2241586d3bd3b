"""The built-in page: images, from the user's file to the request and the browser's storage."""

import base64
import json
import re
from pathlib import Path

import pytest
from conftest import ROOT, Serve
from page_user import HeldReplies, box, converse, note, notice, press, say, second_tab, sent, store_version_1, write
from playwright.sync_api import Locator, Page, Route, expect

PLAIN = ROOT / "fixtures/vision/images/plain.png"
SMALL = ROOT / "fixtures/vision/images/small.png"

COPY = """async (bytes) => {
  const image = new Blob([new Uint8Array(bytes)], { type: "image/png" });
  await navigator.clipboard.write([new ClipboardItem({ "image/png": image })]);
}"""

COUNT_STORED = """() => new Promise((resolve) => {
  indexedDB.open("tare").onsuccess = ({ target }) => {
    const request = target.result.transaction("images").objectStore("images").count();
    request.onsuccess = () => (target.result.close(), resolve(request.result));
  };
})"""


def shorten_reply(route: Route) -> None:
    """The tiny model's weights are random, so it would write until its context is full."""
    body = json.loads(route.request.post_data or "") | {"max_tokens": 4, "seed": 1}
    route.continue_(post_data=json.dumps(body))


@pytest.fixture
def seeing(serve: Serve, page: Page) -> Page:
    """The page of a server whose first model sees, and whose second does not."""
    page.context.route("**/chat/completions", shorten_reply)
    page.goto(serve("vision/qwen3.5", "scripted", "--alias", "sees", "--alias", "blind").url)
    page.get_by_label("Model").select_option("sees")
    return page


def choose(page: Page, *files: Path) -> None:
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach an image").press("Enter")
    chooser.value.set_files(files)


def drop(page: Page, file: Path) -> None:
    devtools = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(file)], "dragOperationsMask": 1}
    for step in ["dragEnter", "dragOver", "drop"]:
        devtools.send("Input.dispatchDragEvent", {"type": step, "x": 600, "y": 300, "data": data})


def padded(path: Path, megabytes: int) -> Path:
    """`PLAIN`, with bytes after its end."""
    path.write_bytes(PLAIN.read_bytes().ljust(megabytes * 1_000_000, b"\0"))
    return path


def thumbnails(page: Page) -> Locator:
    return page.get_by_role("list", name="Attached images").get_by_role("img")


def expect_shown(pictures: Locator, *names: str) -> None:
    expect(pictures).to_have_count(len(names))
    for picture, name in zip(pictures.all(), names, strict=True):
        expect(picture).to_have_accessible_name(name)
        picture.evaluate("picture => picture.decode()")


def part(file: Path) -> dict[str, object]:
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}"},
    }


def test_a_chosen_image_reaches_the_model_and_stays_with_the_chat(seeing: Page) -> None:
    choose(seeing, SMALL, PLAIN)
    press(seeing, "Remove small.png")
    expect(box(seeing)).to_be_focused()
    seeing.reload()
    expect_shown(thumbnails(seeing), "plain.png")
    asked = [part(PLAIN), {"type": "text", "text": "what"}]
    assert sent(seeing, "what") == [asked]
    with_image = int(re.findall(r"(\d+) prompt tokens", note(seeing).inner_text())[0])
    expect_shown(thumbnails(seeing))

    seeing.reload()
    for tab in [second_tab(seeing), seeing]:
        expect_shown(tab.locator(".user img"), "plain.png")
    assert sent(seeing, "more")[0] == asked
    press(seeing, "Chats")
    with seeing.expect_download() as download:
        press(seeing, "Export")
    assert json.loads(download.value.path().read_bytes())["messages"][0]["content"] == asked

    assert seeing.evaluate(COUNT_STORED) == 1
    seeing.on("dialog", lambda dialog: dialog.accept())
    press(seeing, "Delete")
    press(seeing, "Close")
    converse(seeing, "what")
    expect(note(seeing)).to_contain_text(f" {with_image - 98} prompt tokens")
    assert seeing.evaluate(COUNT_STORED) == 0


def test_pasted_and_dropped_images_make_a_message_without_text(seeing: Page) -> None:
    seeing.evaluate(COPY, list(PLAIN.read_bytes()))
    box(seeing).press("ControlOrMeta+V")
    expect_shown(thumbnails(seeing), "image.png")
    drop(seeing, SMALL)
    expect_shown(thumbnails(seeing), "image.png", "small.png")
    [parts] = sent(seeing, "")
    assert parts[1:] == [part(SMALL)] and parts[0] != parts[1]
    expect_shown(seeing.locator(".user img"), "image.png", "small.png")


def test_a_file_that_is_no_image_or_too_large_costs_nothing_else(seeing: Page, tmp_path: Path) -> None:
    (tmp_path / "text.png").write_text("not an image")
    write(seeing, "half")
    choose(seeing, tmp_path / "text.png", PLAIN, padded(tmp_path / "huge.png", 24))
    expect(notice(seeing)).to_contain_text("text.png was not attached: it is not a PNG, JPEG, WebP or GIF")
    expect(notice(seeing)).to_contain_text("huge.png was not attached: a message's images may take 24 MB")
    expect(box(seeing)).to_have_value("half")
    assert sent(seeing, "half") == [[part(PLAIN), {"type": "text", "text": "half"}]]
    expect(notice(seeing)).not_to_contain_text("not attached")


def test_an_image_that_the_server_refuses_returns_to_the_box(seeing: Page, tmp_path: Path) -> None:
    (tmp_path / "cut.png").write_bytes(PLAIN.read_bytes()[:20])
    choose(seeing, tmp_path / "cut.png")
    say(seeing, "what")
    expect(notice(seeing)).to_contain_text("image")
    expect(box(seeing)).to_have_value("what")
    press(seeing, "Remove cut.png")
    assert sent(seeing, "what") == ["what"]


def test_a_retry_sends_the_image_again(seeing: Page) -> None:
    reply = HeldReplies(seeing)
    choose(seeing, PLAIN)
    say(seeing, "what")
    expect(note(seeing)).to_contain_text("Waiting")
    reply.add("half")
    expect(seeing.locator(".content")).to_have_text("half")
    seeing.reload()
    with seeing.expect_request("**/chat/completions") as request:
        press(seeing, "Retry")
    assert json.loads(request.value.post_data or "")["messages"][0]["content"][0] == part(PLAIN)
    expect_shown(seeing.locator(".user img"), "plain.png")


def test_a_model_that_cannot_see_says_so(seeing: Page) -> None:
    choose(seeing, PLAIN)
    expect_shown(thumbnails(seeing), "plain.png")
    seeing.get_by_label("Model").select_option("blind")
    expect(notice(seeing)).to_contain_text("blind cannot see images. Remove them")
    press(seeing, "Remove plain.png")
    expect(notice(seeing)).to_be_hidden()
    expect(seeing.get_by_role("button", name="Attach an image")).to_be_disabled()
    drop(seeing, PLAIN)
    expect(notice(seeing)).to_have_text("blind cannot see images.")
    assert sent(seeing, "one") == ["one"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_chat_of_an_earlier_version_opens_and_takes_an_image(seeing: Page, version: int) -> None:
    if version == 1:
        store_version_1(seeing, "c", "whole")
    else:
        turn = {"id": "t", "place": 0, "asked": 1, "saved": 1, "question": "three", "content": "c", "reasoning": ""}
        turn |= {"model": "m", "note": "", "state": "whole", "leftOut": 0, "tokens": 9, "others": []}
        values = {"tare.chat.1-2": json.dumps({"version": 2, "created": 1}), "tare.part.1-2.turn.t": json.dumps(turn)}
        seeing.evaluate("values => Object.assign(localStorage, values, {'tare.current': '1-2'})", values)
    seeing.evaluate("sessionStorage.clear()")
    seeing.reload()
    seeing.get_by_label("Model").select_option("sees")
    choose(seeing, PLAIN)
    assert sent(seeing, "four")[-3:] == ["three", "c", [part(PLAIN), {"type": "text", "text": "four"}]]
    seeing.reload()
    expect(seeing.locator(".user")).to_have_text(["one", "two", "three", "four"] if version == 1 else ["three", "four"])
    expect_shown(seeing.locator(".user img"), "plain.png")


def test_an_image_that_finds_no_room_is_sent_and_its_loss_is_told(seeing: Page) -> None:
    quota = {"origin": seeing.url.rstrip("/"), "quotaSize": 1}
    seeing.context.new_cdp_session(seeing).send("Storage.overrideQuotaForOrigin", quota)
    choose(seeing, PLAIN)
    expect(notice(seeing)).to_contain_text("no room to keep this chat")
    assert sent(seeing, "what") == [[part(PLAIN), {"type": "text", "text": "what"}]]

    other = second_tab(seeing)
    expect(other.locator(".user")).to_contain_text("plain.png is not stored")
    assert "no longer stored" in str(sent(other, "more")[0])


def test_images_that_outgrow_a_request_can_be_left_out(seeing: Page, tmp_path: Path) -> None:
    reply = HeldReplies(seeing)
    photo = padded(tmp_path / "photo.png", 13)
    choose(seeing, photo)
    say(seeing, "one")
    expect(note(seeing)).to_contain_text("Waiting")
    reply.add("a")
    reply.end()
    choose(seeing, photo)
    say(seeing, "two")
    expect(notice(seeing)).to_contain_text("images take more than 24 MB")
    expect(notice(seeing).get_by_role("button")).to_have_text(["Leave out the oldest turns", "Retry"])
    press(seeing, "Leave out the oldest turns")
    expect(seeing.locator(".left-out .user")).to_have_text("one")
