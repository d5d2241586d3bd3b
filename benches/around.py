#!/usr/bin/env python3
"""Time what lies around the kernels, and print that table of docs/performance.md.

    benches/around.py TOKENIZER TEXT LLAMA_BIN [WORD...]

TOKENIZER is a folder with Qwen3's tokenizer, TEXT is a megabyte or more of prose, and LLAMA_BIN is the folder of llama.cpp's
programs. With words, only the groups `commands`, `tokens`, `overheads`, `requests` or `embeddings` run. The models
have random weights. Each row takes turns with what is beside it, and gives the medians and the median of their ratios.
Needs gguf and numpy, and a built tare.
"""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from peers import ROOT, TARE, output
from shapes import SHAPES

Json = dict[str, Any]
Timer = Callable[[], float]

REPLY_TOKENS = 32
# Long enough for an idle server to pack Qwen3-0.6B.
PACKING_S = 0.5
# With next to no arithmetic, so that a long conversation is read at once.
TINY = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 1, "num_key_value_heads": 1}
LONG_TEXT = {"type": "object", "properties": {"text": {"type": "string", "minLength": 900}}, "required": ["text"]}
PLAIN: Json = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "enable_thinking": False}
SAMPLERS: dict[str, Json] = {
    "Qwen3's own settings": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    "`top_k` 0": {"temperature": 1, "top_k": 0, "top_p": 1},
    "`top_k` 50,000, `top_p` 0.5, `min_p` and penalties": {
        "temperature": 1.5,
        "top_k": 50_000,
        "top_p": 0.5,
        "min_p": 0.001,
        "repetition_penalty": 1.1,
        "presence_penalty": 1,
    },
}
FEATURES: dict[str, Json] = {
    "Plain": {"ignore_eos": True},
    "With a schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": LONG_TEXT}}},
    "With tools": {
        "tools": [{"type": "function", "function": {"name": "note", "parameters": LONG_TEXT}}],
        "tool_choice": "required",
    },
    "With 20 `top_logprobs`": {"ignore_eos": True, "logprobs": True, "top_logprobs": 20},
}


def row(task: str, given: str, ours: Timer, beside: str, theirs: Timer, turns: int) -> None:
    def shown(seconds: float) -> str:
        return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"

    if turns > 1:
        # Fills their caches.
        ours()
        theirs()
    pairs = [(ours(), theirs()) for _ in range(turns)]
    own, other = (shown(median(side)) for side in zip(*pairs, strict=True))
    ratio = median(own / other for own, other in pairs)
    print(f"| {task} | {given} | {own} | {beside} | {other} | {ratio:.2f} |", flush=True)


def command(*words: str | Path) -> Timer:
    def timer() -> float:
        started = time.perf_counter()
        subprocess.run(words, check=True, stdin=subprocess.DEVNULL, capture_output=True)
        return time.perf_counter() - started

    return timer


def post(url: str, request: Json) -> tuple[float, Json]:
    """The seconds that it took, and the answer."""
    asking = urllib.request.Request(url, json.dumps(request).encode(), {"Content-Type": "application/json"})
    started = time.perf_counter()
    with urllib.request.urlopen(asking) as answer:
        body = answer.read()
    return time.perf_counter() - started, json.loads(body)


def seconds(url: str, request: Json) -> float:
    return post(url, request)[0]


@contextmanager
def serving(*words: str | Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(
        [*words, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while not is_ready(url):
                if server.poll() is not None:
                    sys.exit(f"{words[0]} did not start")
                time.sleep(0.1)
            yield url
        finally:
            server.kill()


def is_ready(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health").close()
    except OSError:
        return False
    return True


def serving_replies(model: Path) -> AbstractContextManager[str]:
    return serving(TARE, "serve", model, "--draft", "off", "-c", "4096", "--pack", "on")


def ask(server: str, request: Json, tokens: int) -> tuple[float, Json]:
    """The seconds that it took, and its usage."""
    took, answer = post(f"{server}/v1/chat/completions", request | {"max_tokens": tokens})
    return took, answer["usage"]


def prompt_tokens(server: str, request: Json) -> int:
    return int(ask(server, request, 1)[1]["prompt_tokens"])


def a_token(server: str, request: Json) -> float:
    ask(server, request, 1)
    # With the prompt read, these differ only by the steps.
    short, _ = ask(server, request, 1)
    long, usage = ask(server, request, 1 + REPLY_TOKENS)
    return float((long - short) / (usage["completion_tokens"] - 1))


def in_new_server(model: Path, request: Json) -> float:
    """A process keeps the memory that it is given, and on a shared machine some is faster than other."""
    with serving_replies(model) as server:
        time.sleep(PACKING_S)
        return a_token(server, request)


def in_bench(model: Path, depth: int) -> float:
    flags = ["-p", "0", "-n", str(REPLY_TOKENS), "-d", str(depth), "-r", "1", "--json"]
    return float(1 / json.loads(output(TARE, "bench", model, *flags))[0]["decode_tokens_per_s"])


@dataclass
class Bench:
    tokenizer: Path
    text: str
    llama: Path
    folder: Path

    def model(self, shape: str | Path, *flags: str) -> Path:
        file = self.folder / f"{Path(shape).stem}{''.join(flags)}.gguf"
        if not file.exists():
            output(sys.executable, ROOT / "benches" / "synth.py", shape, file, "--tokenizer", self.tokenizer, *flags)
        return file

    def text_file(self, characters: int) -> Path:
        file = self.folder / f"{characters}.txt"
        file.write_text(self.text[:characters], "utf-8")
        return file

    def commands(self) -> None:
        small = self.model("Qwen3-0.6B")
        for name, file in [("Qwen3-0.6B", small), ("Qwen3-4B", self.model("Qwen3-4B"))]:
            flags: list[str | Path] = ["-n", "1", "-c", "4096"]
            ours: list[str | Path] = [TARE, "run", file, "Hello", "--raw", *flags]
            theirs = command(
                self.llama / "llama-completion", "-m", file, "-p", "Hello", "-no-cnv", "--no-warmup", *flags
            )
            row("Loading, and one token", name, command(*ours), "llama.cpp", theirs, 5)
            cached = command(*ours, "--cache-dir", self.folder / "prefixes")
            row("The same with `--cache-dir`", name, cached, "Without", command(*ours), 5)

        for name, characters in [("1 KB", 1000), ("1 MB", 1_000_000)]:
            text = self.text_file(characters)
            theirs = command(self.llama / "llama-tokenize", "-m", small, "-f", text, "--ids")
            row("`tokenize`", name, command(TARE, "tokenize", small, "-f", text), "llama.cpp", theirs, 5)

        text = self.text_file(100_000)
        for context in ["128", "1024"]:
            flags = ["--text", text, "-c", context, "--kv", "f16", "--pass-keys", "0"]
            theirs = command(self.llama / "llama-perplexity", "-m", small, "-f", text, "-c", context, "--chunks", "1")
            row("`eval`", f"{context} tokens", command(TARE, "eval", small, *flags), "llama.cpp", theirs, 1)

        source, out = self.model("Qwen3-0.6B", "--quant", "BF16"), self.folder / "quantized.gguf"
        for kind in ["Q8_0", "Q4_K_M"]:
            theirs = command(self.llama / "llama-quantize", source, out, kind)
            row(
                "`quantize`",
                f"Qwen3-0.6B to {kind}",
                command(TARE, "quantize", source, out, "--type", kind),
                "llama.cpp",
                theirs,
                1,
            )

    def tiny_model(self) -> Path:
        config = self.folder / "tiny.json"
        config.write_text(json.dumps(SHAPES["Qwen3-0.6B"] | TINY | {"max_position_embeddings": 131_072}))
        return self.model(config, "--layers", "1")

    def tokens(self) -> None:
        model = self.model("Qwen3-0.6B")
        with serving_replies(model) as server:
            greedy = PLAIN | FEATURES["Plain"]
            for name, settings in SAMPLERS.items():
                timers = [partial(a_token, server, request) for request in (greedy | settings, greedy)]
                row("A sampled token", name, timers[0], "Greedy", timers[1], 15)
            depths = [prompt_tokens(server, PLAIN | fields) for fields in FEATURES.values()]
        for (name, fields), depth in zip(FEATURES.items(), depths, strict=True):
            timers = [partial(in_new_server, model, PLAIN | fields), partial(in_bench, model, depth)]
            row("A token from the server", name, timers[0], "`bench`", timers[1], 11)

    def overheads(self) -> None:
        """What the server adds does not depend on the layers, and with one small layer it stands out from the noise."""
        model = self.tiny_model()
        step = partial(in_bench, self.model("Qwen3-0.6B"), 0)
        with serving_replies(model) as server:

            def added(request: Json) -> float:
                return a_token(server, request) - in_bench(model, prompt_tokens(server, request))

            for name, fields in FEATURES.items():
                ours = partial(added, PLAIN | fields)
                row("What the server adds to a token", name, ours, "A step of Qwen3-0.6B", step, 9)

    def requests(self) -> None:
        model = self.tiny_model()
        ours = serving(TARE, "serve", model, "-c", "131072", "--slots", "1")
        theirs = serving(self.llama / "llama-server", "-m", model, "-c", "131072", "-np", "1", "--jinja")
        with ours as own, theirs as other:
            for turns in (20, 2000):
                texts = (self.text[at * 100 :][:100] for at in range(2 * turns - 1))
                messages = [{"role": ["user", "assistant"][at % 2], "content": it} for at, it in enumerate(texts)]
                request = {"messages": messages, "max_tokens": 1}
                timers = [partial(seconds, f"{server}/v1/chat/completions", request) for server in (own, other)]
                row("A cached request", f"{turns:,} turns", timers[0], "llama.cpp", timers[1], 5)

    def embeddings(self) -> None:
        model = self.model("Qwen3-0.6B", "--embeds")
        theirs = serving(self.llama / "llama-server", "-m", model, "-c", "4096", "--embeddings")
        with serving(TARE, "serve", model, "-c", "4096", "--pack", "on") as own, theirs as other:
            starts = iter(range(0, len(self.text), 150))

            def embed(server: str, count: int) -> float:
                texts = [self.text[next(starts) :][:150] for _ in range(count)]
                return seconds(f"{server}/v1/embeddings", {"input": texts})

            for count in (1, 32):
                timers = [partial(embed, server, count) for server in (own, other)]
                row("Embeddings", f"{count} × 150 characters", timers[0], "llama.cpp", timers[1], 3)


def main() -> None:
    if len(sys.argv) < 4 or not shutil.which(TARE):
        sys.exit(__doc__)
    tokenizer, text, llama = map(Path, sys.argv[1:4])
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(tokenizer, text.read_text("utf-8-sig"), llama, Path(folder))
        groups = [bench.commands, bench.tokens, bench.overheads, bench.requests, bench.embeddings]
        print(
            "| Task | Input | tare | Beside | Its time | tare's over that |\n|---|---|---:|---|---:|---:|", flush=True
        )
        for group in groups:
            if group.__name__ in sys.argv[4:] or not sys.argv[4:]:
                group()


if __name__ == "__main__":
    main()
