"""`tare run` and `tare rm` on a terminal."""

import base64
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import pexpect
import pytest
from conftest import ROOT, TARE

# The line editor turns bracketed paste on whenever it starts to read.
READING = "\x1b[?2004h"


class Terminal:
    def __init__(self, folder: Path, *arguments: str, **variables: str) -> None:
        self.folder = folder
        environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1"} | variables
        self.child = pexpect.spawn(str(TARE), list(arguments), cwd=folder, env=environment, timeout=60)
        self.child.delaybeforesend = None

    def wait(self) -> str:
        """What was printed before the next line is asked for."""
        self.child.expect_exact(READING)
        return self.child.before.decode(errors="replace")

    def enter(self, *lines: str) -> str:
        printed = ""
        for line in lines:
            self.child.send(line + "\r")
            printed += self.wait()
        return printed

    def messages(self) -> list[dict[str, str]]:
        assert "saved" in self.enter("/save so far.json")
        return json.loads((self.folder / "so far.json").read_bytes())["messages"]

    def questions(self) -> list[str]:
        return [message["content"] for message in self.messages() if message["role"] == "user"]


Start = Callable[..., Terminal]


@pytest.fixture
def start(tmp_path: Path) -> Iterator[Start]:
    terminals = []

    def chat(*flags: str) -> Terminal:
        terminals.append(Terminal(tmp_path, "run", str(ROOT / "fixtures/scripted"), "--threads", "1", *flags))
        terminals[-1].wait()
        return terminals[-1]

    yield chat
    for terminal in terminals:
        terminal.child.close(force=True)


def test_a_full_context_drops_the_oldest_turns_from_the_prompt_alone(start: Start) -> None:
    # Without it, a prompt would have fewer tokens than this.
    system = "#" * 60
    terminal = start("-c", "256", "--system", system)
    asked = [f"question {number}" for number in range(20)]
    printed = [terminal.enter(question) for question in asked]
    assert all("7🦀" in reply and "error" not in reply for reply in printed)
    notices = [reply for reply in printed if "no longer sees the oldest" in reply]
    assert notices and all(int(reply.split(" cached")[0].split()[-1]) > len(system) for reply in notices)
    assert terminal.messages()[0] == {"role": "system", "content": system} and terminal.questions() == asked


def test_save_load_undo_and_retry(start: Start) -> None:
    terminal = start()
    terminal.enter("one", "two", "/undo", "/no_think", "/RETRY", "/save kept.json")
    expected = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "ok END!"}]
    assert terminal.messages() == expected
    terminal.enter("/clear", "/undo")
    assert terminal.messages() == expected

    other = start()
    other.enter("/load kept.json", "three")
    assert other.questions() == ["one", "three"]


def test_an_image_goes_with_the_next_message_and_is_saved_with_the_chat(start: Start, tmp_path: Path) -> None:
    picture = ROOT / "fixtures/vision/images/plain.png"
    arguments = ["run", str(ROOT / "fixtures/vision/qwen3.5"), "--threads", "1", "--temp", "0", "-n", "4"]
    first, second = Terminal(tmp_path, *arguments), Terminal(tmp_path, *arguments)
    first.wait()
    assert "error: " in first.enter("/image absent.png")
    first.enter(f"/image {picture}", "/undo", f'/image "{picture}"', "What")
    url = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What"}]
    messages = first.messages()
    assert messages[0]["content"] == parts

    second.wait()
    assert "prompt 1" in second.enter("/load so far.json", "/retry")
    assert second.messages() == messages
    blind = start()
    assert "has no image tower" in blind.enter(f"/image {picture}")
    assert "loaded 1 turn" in blind.enter("/load so far.json")


def test_an_images_name_is_read_as_a_terminal_types_a_dropped_file(tmp_path: Path) -> None:
    (tmp_path / "Jo's shot~ (1).png").write_bytes((ROOT / "fixtures/vision/images/plain.png").read_bytes())
    terminal = Terminal(tmp_path, "run", str(ROOT / "fixtures/vision/qwen3.5"), "--threads", "1")
    terminal.wait()
    for typed in [r"Jo\'s\ shot\~\ \(1\).png ", r"'Jo'\''s shot~ (1).png' ", "Jo's shot~ (1).png"]:
        assert "goes with the next message" in terminal.enter(f"/image {typed}"), typed


def test_a_chat_loads_as_people_save_it(start: Start, tmp_path: Path) -> None:
    messages = [{"role": "user", "content": "é\nb"}, {"role": "assistant", "content": "c"}]
    text = json.dumps(messages, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "list.json").write_bytes(text.encode("utf-8-sig"))
    terminal = start()
    terminal.enter('/load "list.json"')
    assert terminal.messages() == messages


def test_a_wrong_command_is_an_error_and_loses_nothing(start: Start, tmp_path: Path) -> None:
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "empty.json").write_text("[]")
    terminal = start()
    terminal.enter("one")
    for line in ["/svae x", "/save", "/save notes.txt", "/save no/folder", "/load notes.txt", "/load empty.json"]:
        printed = terminal.enter(line)
        assert "error: " in printed and "🦀" not in printed, line
    terminal.enter("/etc/hosts is a file")
    assert terminal.questions() == ["one", "/etc/hosts is a file"] and (tmp_path / "notes.txt").read_text() == "mine"


def test_a_message_may_have_several_lines(start: Start) -> None:
    terminal = start()
    terminal.enter('"""', "/a", "", "  b", '"""', "c\\", "d")
    assert terminal.questions() == ["/a\n\n  b", "c\nd"]


def test_lines_in_one_write_all_arrive(start: Start) -> None:
    terminal = start()
    terminal.child.send("one\ntwo\nthree\n")
    for _ in range(3):
        terminal.wait()
    assert terminal.questions() == ["one", "two", "three"]


def test_a_line_that_is_not_utf8_is_refused_alone(start: Start) -> None:
    terminal = start()
    terminal.enter("one")
    terminal.child.send(b"caf\xe9 au lait\r")
    assert "not UTF-8" in terminal.wait()
    terminal.enter("two")
    assert terminal.questions() == ["one", "two"]


@pytest.mark.parametrize(("answer", "status"), [("", 1), ("no", 1), ("Y", 0)])
def test_rm_asks(tmp_path: Path, answer: str, status: int) -> None:
    snapshot = tmp_path / "models--owner--model/snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    model = Path(shutil.copy(ROOT / "fixtures/dense/model.gguf", snapshot / "m-Q8_0.gguf"))
    child = Terminal(tmp_path, "rm", "owner/model", HF_HUB_CACHE=str(tmp_path)).child
    child.expect(r"(?s)frees [\d.]+ kB.*\[y/N\]")
    child.sendline(answer)
    child.expect(pexpect.EOF)
    assert child.wait() == status and model.exists() == bool(status)
