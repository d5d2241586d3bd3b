"""Ollama's own clients, LangChain and LiteLLM, against a server that loads on demand.

The JavaScript client is the `ollama` package under $OLLAMA_JS, and the program is the `ollama` on the PATH. Each is skipped if absent.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import litellm
import ollama
import pexpect
import pytest
from conftest import ROOT, Serve
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM

GREEDY = {"temperature": 0}
QUESTION = [{"role": "user", "content": "hi"}]
NAMES = ["adder:latest", "talker:latest", "vectors:latest"]


def add(a: int) -> int:
    """Adds one."""
    return a + 1


@pytest.fixture
def url(serve: Serve, adder: str, tmp_path: Path) -> str:
    folder = tmp_path / "models"
    shutil.copytree(adder, folder / "adder")
    shutil.copytree(ROOT / "fixtures/scripted", folder / "talker")
    shutil.copytree(ROOT / "fixtures/embedding", folder / "vectors", ignore=shutil.ignore_patterns("*.gguf"))
    config = tmp_path / "models.toml"
    config.write_text('[models.talker]\nmodel = "models/talker"\ntemperature = 0\n')
    return serve("--models", str(folder), "--config", str(config)).url


def test_the_python_client(url: str) -> None:
    client = ollama.Client(url)
    assert sorted(str(model.model) for model in client.list().models) == NAMES
    assert client.show("adder").capabilities == ["completion", "tools", "thinking"]
    assert client.ps().models == []

    chunks = list(client.chat("talker", QUESTION, stream=True, think=True, options={"num_ctx": 2048}))
    assert "".join(chunk.message.thinking or "" for chunk in chunks) == "sum"
    assert "".join(chunk.message.content or "" for chunk in chunks) == "7🦀"
    assert [chunk.done for chunk in chunks[-2:]] == [False, True] and chunks[-1].eval_count == 9
    assert client.generate("talker", "hi", think=False).response == "ok END!"
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    assert json.loads(str(client.generate("talker", "hi", think=False, format=schema).response)) == {"a": 1}

    called = client.chat("adder", QUESTION, tools=[add], think=False, options=GREEDY)
    (call,) = called.message.tool_calls or []
    assert (call.function.name, call.function.arguments) == ("add", {"a": 9})
    history = [*QUESTION, called.message, {"role": "tool", "tool_name": "add", "content": "10"}]
    after = client.chat("adder", history, tools=[add], options=GREEDY)
    assert after.message.content == "7🦀" and (after.prompt_eval_count or 0) > (called.prompt_eval_count or 0)

    assert [len(vector) for vector in client.embed("vectors", ["a", "b"], dimensions=8).embeddings] == [8, 8]
    assert sorted(str(model.model) for model in client.ps().models) == NAMES
    with pytest.raises(ollama.ResponseError, match="not served here") as absent:
        client.chat("absent", QUESTION)
    assert absent.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="tare pull"):
        client.pull("absent")


def test_langchain(url: str) -> None:
    chat = ChatOllama(model="adder", base_url=url, temperature=0, reasoning=False, validate_model_on_init=True)
    called = chat.bind_tools([add]).invoke("hi")
    assert [(call["name"], call["args"]) for call in called.tool_calls] == [("add", {"a": 9})]
    history = [HumanMessage("hi"), called, ToolMessage("10", tool_call_id=called.tool_calls[0]["id"])]
    after = chat.bind_tools([add]).invoke(history, reasoning=True)
    assert (after.content, after.additional_kwargs["reasoning_content"]) == ("7🦀", "sum")
    assert OllamaLLM(model="talker", base_url=url, reasoning=False).invoke("hi") == "ok END!"
    assert len(OllamaEmbeddings(model="vectors", base_url=url).embed_query("a")) == 64


def test_litellm(url: str) -> None:
    reply = litellm.completion("ollama_chat/talker", QUESTION, api_base=url)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("7🦀", 9)


SCRIPT = """
import { Ollama } from "ollama";
const client = new Ollama({ host: process.argv[1] });
const messages = [{ role: "user", content: "hi" }];
const tools = [{ type: "function", function: { name: "add", parameters: { type: "object", properties: { a: { type: "integer" } } } } }];
const calls = [];
for await (const part of await client.chat({ model: "adder", messages, tools, think: false, stream: true, options: { temperature: 0 } })) {
  calls.push(...(part.message.tool_calls ?? []).map((call) => call.function.arguments));
}
console.log(JSON.stringify([
  calls,
  (await client.generate({ model: "talker", prompt: "hi", think: true })).thinking,
  (await client.embed({ model: "vectors", input: "a" })).embeddings[0].length,
  (await client.show({ model: "vectors" })).capabilities,
  (await client.list()).models.length,
  (await client.ps()).models.length,
]));
"""


@pytest.mark.skipif("OLLAMA_JS" not in os.environ, reason="$OLLAMA_JS is not set")
def test_the_javascript_client(url: str) -> None:
    command = ["node", "--input-type=module", "-e", SCRIPT, url]
    printed = subprocess.check_output(command, cwd=os.environ["OLLAMA_JS"], timeout=120)
    assert json.loads(printed) == [[{"a": 9}], "sum", 64, ["embedding"], 3, 3]


@pytest.mark.skipif(not shutil.which("ollama"), reason="the ollama program is not installed")
def test_the_program(url: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("OLLAMA_HOST", url)
    monkeypatch.setenv("HOME", str(tmp_path))

    def program(*arguments: str) -> str:
        return subprocess.check_output(["ollama", *arguments], stdin=subprocess.DEVNULL, text=True, timeout=120)

    assert all(name in program("list") for name in NAMES)
    assert "qwen3" in program("show", "talker")
    assert program("run", "talker", "--think=false", "hi").strip() == "ok END!"
    assert "100% CPU" in program("ps")
    program("stop", "talker")
    assert "talker" not in program("ps")

    chat = pexpect.spawn("ollama", ["run", "talker"], encoding="utf-8", timeout=120)
    chat.expect(">>>")
    chat.send("hi\r")
    chat.expect("🦀")
    chat.close()
