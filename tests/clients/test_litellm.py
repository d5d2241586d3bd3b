"""LiteLLM, which many agents are built on, through each of the three APIs that it can reach tare by."""

import json
import os
from typing import Any

import pytest
from conftest import Respell, Serve

# Or else importing it downloads a list of models, and its first request to Anthropic a list of headers.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"

import litellm

litellm.telemetry = False
# pydantic has much to say about LiteLLM's own types.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydantic", "ignore::DeprecationWarning:litellm")

HI = [{"role": "user", "content": "Hi"}]
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
# LiteLLM's prefix for an API, and the path that it wants in the URL.
PATHS = {"openai": "/v1", "openai/responses": "/v1", "anthropic": ""}


def settings(api: str, url: str) -> dict[str, Any]:
    return {"model": f"{api}/scripted", "api_base": url + PATHS[api], "api_key": "unused", "temperature": 0}


@pytest.mark.parametrize("api", PATHS)
def test_a_streamed_call_and_its_result(serve: Serve, respelled: Respell, api: str) -> None:
    # The model calls whether it thinks, as it does for OpenAI's APIs, or not, as for Anthropic's.
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 9}}\n</tool_call>'
    request = settings(api, serve(respelled({"7": call, "ok": call + "\n"})).url) | {"tools": [ADD]}
    chunks = list(litellm.completion(**request, messages=HI, stream=True))
    choice = litellm.stream_chunk_builder(chunks).choices[0]
    (made,) = choice.message.tool_calls
    assert (made.function.name, json.loads(made.function.arguments)) == ("add", {"a": 9})
    assert choice.finish_reason == "tool_calls"

    def prompt_tokens(result: str) -> int:
        messages = [*HI, choice.message, {"role": "tool", "tool_call_id": made.id, "content": result}]
        return int(litellm.completion(**request, messages=messages).usage.prompt_tokens)

    assert prompt_tokens("999") == prompt_tokens("9") + 2


@pytest.mark.parametrize("api", PATHS)
def test_a_prompt_that_is_too_long_is_recognised(serve: Serve, api: str) -> None:
    with pytest.raises(litellm.ContextWindowExceededError):
        request = settings(api, serve("scripted", "-c", "64").url)
        litellm.completion(**request, messages=[{"role": "user", "content": "a b " * 100}])
