#!/usr/bin/env python3
"""Runs real coding agents against `tare serve` on loopback. Exits 1 unless each changes a file and ends cleanly.

The model is `fixtures/scripted`, respelled so that it thinks and calls the agent's own tool, and says its last words only
once it has been shown a result. The agents are installed on first use, and run in a home of their own with telemetry and
update checks off. This needs npm, Node.js 22 and ripgrep.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tare-agents"
MODEL = "scripted"
# The fixture's tokens are single bytes, so a prompt has about four times its usual count.
CONTEXT_TOKENS = 262_144
SECONDS = 600
FILE = "note.txt"
BEFORE = "before\n"
AFTER = "after\n"
TASK = f"Change {FILE}."
LAST_WORDS = "ok END!"
COMMAND = f"echo after > {FILE}"
PATCH = f"*** Begin Patch\n*** Update File: {FILE}\n@@\n-{BEFORE}+{AFTER}*** End Patch\n"
SCRIPT = f"await tools.exec_command({json.dumps({'cmd': COMMAND})})"
CODEX = "@openai/codex@0.177.3"

# After one newline the model thinks and writes its action, and after two it says LAST_WORDS. A request with no tools,
# such as for a title, gets the action only from a model whose action is no call. Like Qwen3.5's, this template refuses a
# system message that is not the first.
TEMPLATE = """\
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- for message in messages %}
    {%- if message.role == 'system' and not loop.first %}{{ raise_exception('a late system message') }}{% endif -%}
    <|im_start|>{{ message.role + '\\n' }}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {%- for call in message.tool_calls or [] -%}
        <tool_call>{{ call.function | tojson }}</tool_call>
    {%- endfor %}
    {{- message.content }}<|im_end|>
{%- endfor -%}
<|im_start|>assistant{{ '\\n' }}
{%- if messages | selectattr('role', 'eq', 'tool') | list or (CALLS and not tools) %}
    {{- '<think>\\n\\n</think>\\n\\n' }}
{%- endif %}"""
REPLY_LINE = re.compile(r"POST (\S+) 200 .* prompt (\d+) tokens, (\d+) cached \| .* \| (\w+)$", re.MULTILINE)


@dataclass
class Launch:
    arguments: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    # By their paths in the agent's home.
    files: dict[str, str] = field(default_factory=dict)


@dataclass
class Agent:
    # As npm or pip names it.
    package: str
    program: str
    # What the model writes, given the file to change.
    action: Callable[[Path], str]
    # Given the server's URL.
    launch: Callable[[str], Launch]
    calls_tools: bool = True


def call(name: str, **arguments: Any) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def codex(url: str, model: str = MODEL) -> Launch:
    config = f"""\
model = "{model}"
model_provider = "tare"
model_context_window = {CONTEXT_TOKENS}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = {{ apps = false, plugins = false, remote_plugin = false, daemon_auto_start = false, daemon_updates = false }}

[model_providers.tare]
name = "tare"
base_url = "{url}/v1"
wire_api = "responses"
"""
    return Launch(["exec", "--sandbox", "workspace-write", TASK], files={".codex/config.toml": config})


def qwen_code(url: str) -> Launch:
    settings = {
        "general": {"enableAutoUpdate": False},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
    }
    environment = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "unused", "OPENAI_MODEL": MODEL}
    return Launch(["--approval-mode", "yolo", TASK], environment, {".qwen/settings.json": json.dumps(settings)})


def opencode(url: str) -> Launch:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {MODEL: {"limit": {"context": CONTEXT_TOKENS, "output": 8192}}},
    }
    config = {"model": f"tare/{MODEL}", "provider": {"tare": provider}, "autoupdate": False, "share": "disabled"}
    switches = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]
    environment = {f"OPENCODE_DISABLE_{name}": "1" for name in switches} | {"npm_config_offline": "true"}
    return Launch(["run", "--pure", TASK], environment, {".config/opencode/opencode.json": json.dumps(config)})


def aider(url: str) -> Launch:
    # Without these, aider and LiteLLM each download a list of models.
    metadata = {f"openai/{MODEL}": {"max_input_tokens": CONTEXT_TOKENS, "litellm_provider": "openai", "mode": "chat"}}
    environment = {"OPENAI_API_BASE": f"{url}/v1", "OPENAI_API_KEY": "unused", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    quiet = ["--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-git", "--no-pretty"]
    arguments = ["--model", f"openai/{MODEL}", *quiet, "--message", TASK, FILE]
    return Launch(arguments, environment, {".aider.model.metadata.json": json.dumps(metadata)})


AGENTS = {
    "codex": Agent(CODEX, "codex", lambda _: call("exec_command", cmd=COMMAND), codex),
    # Told that the model is one of OpenAI's, Codex offers custom tools, and for the second puts them in namespaces.
    "codex-patch": Agent(CODEX, "codex", lambda _: call("apply_patch", input=PATCH), partial(codex, model="gpt-5.5")),
    "codex-script": Agent(
        CODEX, "codex", lambda _: call("functions.exec", input=SCRIPT), partial(codex, model="gpt-6.3-astra")
    ),
    "qwen-code": Agent(
        "@qwen-code/qwen-code@0.24.4",
        "qwen",
        lambda _: call("run_shell_command", command=COMMAND),
        qwen_code,
    ),
    "opencode": Agent(
        "opencode-ai@1.19.5", "opencode", lambda file: call("write", filePath=str(file), content=AFTER), opencode
    ),
    "aider": Agent("aider-chat==0.86.2", "aider", lambda _: f"{FILE}\n```\n{AFTER}```\n", aider, calls_tools=False),
}


def install(agent: Agent) -> Path:
    """The agent's program."""
    folder = CACHE / re.sub(r"[^\w.]+", "-", agent.package).strip("-")
    from_pip = "==" in agent.package
    program = folder / ("bin" if from_pip else "node_modules/.bin") / agent.program
    if not program.exists() and from_pip:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run(
            [folder / "bin/pip", "install", "--quiet", "--disable-pip-version-check", agent.package], check=True
        )
    elif not program.exists():
        quiet = ["--silent", "--no-audit", "--no-fund", "--no-update-notifier"]
        subprocess.run(["npm", "install", *quiet, "--prefix", folder, agent.package], check=True)
    return program


def edit_json(path: Path, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    old = json.loads(path.read_bytes())
    path.write_text(json.dumps(old | change(old)))


def write_model(folder: Path, action: str, calls_tools: bool) -> None:
    """The fixture says `7` after it has thought, and that token now spells the action."""

    def respell(tokenizer: dict[str, Any]) -> dict[str, Any]:
        added = tokenizer["added_tokens"]
        return {"added_tokens": [*added, added[-1] | {"id": tokenizer["model"]["vocab"]["7"], "content": action}]}

    shutil.copytree(ROOT / "fixtures/scripted", folder)
    edit_json(folder / "tokenizer.json", respell)
    edit_json(folder / "config.json", lambda _: {"max_position_embeddings": CONTEXT_TOKENS})
    edit_json(
        folder / "tokenizer_config.json", lambda _: {"chat_template": TEMPLATE.replace("CALLS", str(calls_tools))}
    )


def run_agent(program: Path, launch: Launch, home: Path, project: Path) -> subprocess.CompletedProcess[str]:
    for name, text in launch.files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    # None of the user's own keys, proxies or settings reach the agent.
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8", "DO_NOT_TRACK": "1"}
    return subprocess.run(
        [str(program), *launch.arguments],
        cwd=project,
        env=environment | launch.environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=SECONDS,
        check=False,
    )


def faults(agent: Agent, ran: subprocess.CompletedProcess[str], text: str, log: str) -> list[str]:
    checks = {
        f"it exited with {ran.returncode}": ran.returncode == 0,
        f"the file holds {text!r}": text == AFTER,
        "a request was refused": not re.search(r"^(GET|POST) \S+ [45]\d\d ", log, re.MULTILINE),
    }
    if agent.calls_tools:
        replies = REPLY_LINE.findall(log)
        asked = [int(prompt) for _, prompt, _, reason in replies if reason == "tool_calls"]
        reused = max((int(cached) for _, _, cached, _ in replies), default=0)
        checks["the result did not reach the model"] = LAST_WORDS in ran.stdout
        checks["the second turn did not reuse the first's prompt"] = len(asked) == 1 and reused >= asked[0]
    return [fault for fault, passed in checks.items() if not passed]


def check(name: str, tare: Path, scratch: Path, verbose: bool) -> bool:
    agent = AGENTS[name]
    program = install(agent)
    home = scratch / "home"
    file = scratch / "project" / FILE
    file.parent.mkdir()
    file.write_text(BEFORE)
    subprocess.run(["git", "init", "--quiet", file.parent], check=True)
    write_model(scratch / MODEL, agent.action(file), agent.calls_tools)

    # An agent may ask for a title between its turns, and that must not take the conversation's slot.
    command = [
        str(tare),
        "serve",
        str(scratch / MODEL),
        "--port",
        "0",
        "--slots",
        "2",
        "-c",
        str(CONTEXT_TOKENS),
        "--json",
    ]
    environment = {key: value for key, value in os.environ.items() if key != "TARE_API_KEY"}
    with (
        open(scratch / "log", "w") as stderr,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=stderr) as server,
    ):
        try:
            assert server.stdout
            started = server.stdout.readline()
            if not started:
                sys.exit(f"the server did not start: {(scratch / 'log').read_text()}")
            ran = run_agent(program, agent.launch(json.loads(started)["url"]), home, file.parent)
        finally:
            server.terminate()
    log = (scratch / "log").read_text()

    found = faults(agent, ran, file.read_text(), log)
    print(f"{name} ({agent.package}): {'; '.join(found) or 'ok'}")
    for path, prompt, cached, reason in REPLY_LINE.findall(log):
        print(f"    {path}: {prompt} tokens, {cached} cached, {reason}")
    if found or verbose:
        print(ran.stdout, log, sep="\n", file=sys.stderr)
    return not found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tare", type=Path, help="the binary")
    parser.add_argument("--only", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--verbose", action="store_true", help="show each agent's output and the server's log")
    arguments = parser.parse_args()
    CACHE.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in arguments.only:
        # Codex does not set itself up under the system's temporary folder.
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            try:
                failed |= not check(name, arguments.tare.resolve(), Path(scratch), arguments.verbose)
            except (subprocess.SubprocessError, FileNotFoundError) as cause:
                print(f"{name}: {cause}")
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
