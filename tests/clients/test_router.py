"""The manual's two replicas behind smg, with only the ports changed."""

import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import openai
import pytest
from conftest import ROOT, Serve, Server

ENDLESS: dict[str, Any] = {"model": "scripted", "prompt": "#", "temperature": 0, "max_tokens": 10**6}


def spare_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def gauge(replica: Server, name: str) -> float:
    return float(re.findall(rf"^{name}\S* (\S+)$", urlopen(f"{replica.url}/metrics").read().decode(), re.MULTILINE)[0])


@contextmanager
def router(replicas: list[Server]) -> Iterator[openai.OpenAI]:
    (line,) = re.findall(
        r"^    smg (launch(?:.*\\\n)*.*)", (ROOT / "docs/replicas.md").read_text("utf-8"), re.MULTILINE
    )
    port = spare_port()
    line = re.sub(r"http://127\.0\.0\.1:808(\d)", lambda found: replicas[int(found[1]) - 1].url, line)
    arguments = line.replace("\\\n", "").replace("--port 8080", f"--port {port}").split()
    command = [str(Path(sys.executable).with_name("smg")), *arguments, "--prometheus-port", str(spare_port())]
    command += ["--log-level", "warn"]
    with subprocess.Popen(command) as process:
        try:
            deadline = time.monotonic() + 120
            workers = ""
            while workers.count('"is_healthy":true') < len(replicas):
                assert process.poll() is None and time.monotonic() < deadline, workers
                time.sleep(0.1)
                with suppress(OSError):
                    workers = urlopen(f"http://127.0.0.1:{port}/workers").read().decode()
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
        finally:
            process.kill()


def reused_tokens(client: openai.OpenAI) -> int:
    """Of eight conversations of ten turns, all at once."""

    def converse(number: int) -> int:
        messages: list[Any] = [{"role": "system", "content": f"{number} is the topic. " * 12}]
        cached = 0
        for turn in range(10):
            messages.append({"role": "user", "content": f"Question {turn} about {number}? " * 4})
            reply = client.chat.completions.create(model="scripted", messages=messages, temperature=0)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            assert reply.usage and reply.usage.prompt_tokens_details
            cached += reply.usage.prompt_tokens_details.cached_tokens or 0
        return cached

    with ThreadPoolExecutor(8) as pool:
        return sum(pool.map(converse, range(8)))


def test_conversations_stay_with_their_cache(serve: Serve) -> None:
    alone = reused_tokens(serve("scripted", "--slots", "8").client())
    replicas = [serve("scripted", "--slots", "8") for _ in range(2)]
    with router(replicas) as client:
        routed = reused_tokens(client)
    print(f"reused {routed} tokens behind the router, and {alone} on one server")
    assert routed >= 0.9 * alone > 0
    assert all(gauge(replica, "tare_prompt_tokens_total") > 0 for replica in replicas)


def test_a_killed_replica_loses_only_its_running_reply(serve: Serve) -> None:
    replicas = [serve("scripted", "-c", "1024k") for _ in range(2)]
    with router(replicas) as client, client.completions.create(**ENDLESS, stream=True) as stream:
        assert next(stream).choices[0].text == "#"
        (busy,) = (replica for replica in replicas if gauge(replica, "vllm:num_requests_running") == 1)
        assert 0 < gauge(busy, "vllm:kv_cache_usage_perc") < 1
        busy.process.kill()
        # The first has the lost reply's prompt, so the router would rather send it to the dead replica.
        for prompt, text in [("#", "###"), ("E", "ND!")] * 5:
            assert client.completions.create(**ENDLESS | {"prompt": prompt, "max_tokens": 3}).choices[0].text == text
        with pytest.raises(Exception, match="(?i)stream|peer closed|connection"):
            list(stream)
