"""Servers for the tests that use other people's clients. They run $TARE, or else target/release/tare."""

import json
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest
from playwright.sync_api import Browser, Page, sync_playwright

ROOT = Path(__file__).resolve().parents[2]
TARE = Path(os.environ.get("TARE", ROOT / "target/release/tare")).resolve()


@dataclass
class Server:
    process: subprocess.Popen[str]
    url: str

    def client(self, key: str = "unused") -> openai.OpenAI:
        """One that checks every response against the specification's types."""
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)


Serve = Callable[..., Server]
Respell = Callable[[dict[str, str]], str]


@pytest.fixture
def serve(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Iterator[Serve]:
    monkeypatch.delenv("TARE_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    processes = []

    def start(*arguments: str, port: str = "0") -> Server:
        command = [str(TARE), "serve", "--port", port, "--threads", "1", "--json", *arguments]
        process = subprocess.Popen(command, cwd=ROOT / "fixtures", stdout=subprocess.PIPE, text=True)
        processes.append(process)
        assert process.stdout
        return Server(process, json.loads(process.stdout.readline())["url"])

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def respelled(tmp_path: Path) -> Respell:
    """`scripted` with some tokens spelling other text, and with a template that asks for tool calls."""

    def make(spellings: dict[str, str]) -> str:
        folder = shutil.copytree(ROOT / "fixtures/scripted", tmp_path / "scripted")
        tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
        added, vocab = tokenizer["added_tokens"], tokenizer["model"]["vocab"]
        added += [added[-1] | {"id": vocab[old], "content": new} for old, new in spellings.items()]
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        config["chat_template"] = "{# <tool_call> #}" + config["chat_template"]
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return str(folder)

    return make


@pytest.fixture
def adder(respelled: Respell) -> str:
    """A model that, with thinking off, says `ok ` and calls `add` with `{"a": 9}`. With it on, it says `7🦀`."""
    return respelled({"E": '<tool_call>\n{"name": "add", ', "N": '"arguments": {"a": ', "D": "9}}\n</tool_call>"})


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    """The Chromium that $CHROMIUM names, or that is on the PATH."""
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "install Chromium, or name it in $CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        faults: list[object] = []
        context.on("weberror", lambda fault: faults.append(fault.error))
        yield context.new_page()
        assert not faults
