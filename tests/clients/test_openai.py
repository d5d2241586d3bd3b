"""The official client against a running server. `scripted` says the lines in fixtures/make.py; `dense` is random."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal
from urllib.request import urlopen

import jsonschema
import openai
import pydantic
import pytest
from conftest import ROOT, Serve
from prometheus_client.openmetrics.parser import text_string_to_metric_families

HI: dict[str, Any] = {"model": "scripted", "messages": [{"role": "user", "content": "hi"}], "temperature": 0}
NO_THINK: dict[str, Any] = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
RANDOM = HI | NO_THINK | {"model": "dense", "temperature": 1.5}


class Roll(pydantic.BaseModel):
    colour: Literal["red", "grün"]
    pips: int = pydantic.Field(ge=1, le=6)


class Throw(pydantic.BaseModel):
    rolls: list[Roll] = pydantic.Field(min_length=1, max_length=3)
    note: str = pydantic.Field(max_length=8)
    fair: bool | None


def streamed(client: openai.OpenAI, request: dict[str, Any]) -> list[str]:
    chunks = client.chat.completions.create(**request, stream=True)
    return [choice.delta.content for chunk in chunks for choice in chunk.choices if choice.delta.content]


def test_models_are_listed_and_chosen_by_name(serve: Serve) -> None:
    client = serve("scripted", "dense").client()
    assert [model.id for model in client.models.list()] == ["scripted", "dense"]
    assert client.models.retrieve("dense").id == "dense"
    assert client.completions.create(model="scripted", prompt="E", temperature=0).choices[0].text == "ND!"
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="E")


@pytest.mark.parametrize("variables", [{}, {"open_think": True}])
def test_thinking_is_set_apart_and_the_crab_arrives_whole(serve: Serve, variables: dict[str, bool]) -> None:
    client, request = serve("scripted").client(), HI | {"extra_body": {"chat_template_kwargs": variables}}
    choice = client.chat.completions.create(**request).choices[0]
    assert (choice.message.to_dict()["reasoning_content"], choice.message.content) == ("sum", "7🦀")
    assert choice.finish_reason == "stop"
    assert streamed(client, request) == ["7", "🦀"]


def test_with_thinking_off_all_is_content_and_the_other_end_token_ends_it(serve: Serve) -> None:
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    choice = serve("scripted").client().chat.completions.create(**HI | NO_THINK | {"messages": parts}).choices[0]
    assert choice.message.to_dict() == {"role": "assistant", "content": "ok END!", "refusal": None}
    assert choice.finish_reason == "stop"


def test_a_stop_string_is_held_back_until_it_is_decided(serve: Serve) -> None:
    client, request = serve("scripted").client(), HI | NO_THINK | {"stop": "END"}
    assert streamed(client, request) == ["ok", " "]
    assert streamed(client, request | {"max_tokens": 4}) == ["ok", " ", "EN"]


def test_tools_reach_the_template_as_python_writes_them(serve: Serve) -> None:
    client = serve("dense").client()
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"default": {"z": "a<b & é", "a": 1}}}}]
    answer = client.chat.completions.create(**RANDOM | {"tools": tools, "tool_choice": "required", "max_tokens": 1})
    prompt = f"<|im_start|>tools\n{json.dumps(tools, ensure_ascii=False)}<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n"
    again = client.completions.create(model="dense", prompt=prompt + "<|im_start|>assistant\n<think>\n\n</think>\n\n")
    assert answer.usage and again.usage and again.usage.prompt_tokens_details
    assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens == answer.usage.prompt_tokens


def test_earlier_and_simultaneous_requests_change_no_answer(serve: Serve) -> None:
    def ask(client: openai.OpenAI, prompt: str) -> str:
        return client.completions.create(model="dense", prompt=prompt, temperature=0, logprobs=0).choices[0].to_json()

    a, b = "The cache stores one key and one value per token. " * 9, "one value"
    prompts = [a, a, b, a, a[:300]]
    fresh = {prompt: ask(serve("dense").client(), prompt) for prompt in set(prompts)}
    client = serve("dense").client()
    assert [ask(client, prompt) for prompt in prompts] == [fresh[prompt] for prompt in prompts]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, [serve("dense").client()] * 6, [a, b] * 3)) == [fresh[a], fresh[b]] * 3


def test_usage_comes_last_in_a_stream_and_counts_the_cache(serve: Serve) -> None:
    client = serve("scripted").client()
    first = client.chat.completions.create(**HI).usage
    *chunks, last = client.chat.completions.create(**HI, stream=True, stream_options={"include_usage": True})
    assert first and last.usage and last.usage.prompt_tokens_details
    assert not last.choices and not any(chunk.usage for chunk in chunks)
    assert (last.usage.completion_tokens, last.usage.total_tokens) == (9, first.prompt_tokens + 9)
    assert last.usage.prompt_tokens_details.cached_tokens == first.prompt_tokens


def test_logprobs_give_each_tokens_bytes(serve: Serve) -> None:
    client = serve("scripted").client()
    scored = client.chat.completions.create(**HI, logprobs=True, top_logprobs=2).choices[0].logprobs
    assert scored and scored.content
    assert b"".join(bytes(token.bytes or []) for token in scored.content).decode() == "<think>sum</think>7🦀"
    assert all(len(token.top_logprobs) == 2 and math.exp(token.logprob) > 0.99 for token in scored.content)
    chunks = client.chat.completions.create(**HI, logprobs=True, top_logprobs=2, stream=True)
    pieces = [chunk.choices[0].logprobs for chunk in chunks]
    assert [token for piece in pieces if piece for token in piece.content or []] == scored.content
    older = client.completions.create(model="scripted", prompt="é7", temperature=0, logprobs=0).choices[0].logprobs
    assert older and older.tokens and (older.tokens[0], older.text_offset) == ("bytes:\\xf0", [2, 3, 3, 3])


def test_a_seed_repeats_and_a_penalty_changes_the_reply(serve: Serve) -> None:
    client = serve("dense").client()

    def ask(**more: Any) -> str | None:
        # Without its end tokens, greedy decoding soon repeats itself.
        request = RANDOM | {"max_tokens": 40, "logit_bias": {"302": -100, "304": -100}} | more
        return client.chat.completions.create(**request).choices[0].message.content

    assert ask(seed=1) == ask(seed=1) != ask(seed=2)
    assert ask(temperature=0, frequency_penalty=2) != ask(temperature=0) != ask(temperature=0, presence_penalty=2)


@pytest.mark.parametrize("seed", range(5))
def test_the_client_parses_a_schemas_answer(serve: Serve, seed: int) -> None:
    message = (
        serve("dense").client().chat.completions.parse(**RANDOM, response_format=Throw, seed=seed).choices[0].message
    )
    assert isinstance(message.parsed, Throw)
    jsonschema.validate(json.loads(message.content or ""), Throw.model_json_schema())


def test_the_client_assembles_a_forced_call_from_its_chunks(serve: Serve) -> None:
    tool = openai.pydantic_function_tool(Throw)
    request = RANDOM | {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "Throw"}}, "seed": 1}
    with serve("dense").client().chat.completions.stream(**request) as stream:
        assert sum(event.type == "tool_calls.function.arguments.delta" for event in stream) > 5
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls or []
    assert choice.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Throw)


def test_a_call_and_its_result_go_back_into_the_conversation(serve: Serve, adder: str) -> None:
    client = serve(adder).client()
    request = HI | {"tools": [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]}
    message = client.chat.completions.create(**request | NO_THINK).choices[0].message
    (call,) = message.tool_calls or []
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 9})
    messages = [*HI["messages"], message, {"role": "tool", "tool_call_id": call.id, "content": "9"}]
    assert client.chat.completions.create(**request | {"messages": messages}).choices[0].message.content == "7🦀"


def test_refusals_become_the_clients_own_errors(serve: Serve) -> None:
    server = serve("scripted", "-c", "64", "--api-key", "k")
    with pytest.raises(openai.AuthenticationError):
        server.client("wrong").models.list()
    client = server.client("k")
    with pytest.raises(openai.BadRequestError, match="65.*64") as refused:
        client.completions.create(model="scripted", prompt="#" * 65, stream=True)
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(**HI, modalities=["text", "audio"])
    assert (refused.value.param, refused.value.code) == ("modalities", "unsupported_parameter")
    with pytest.raises(openai.APIStatusError) as oversized:
        client.completions.create(model="scripted", prompt="#" * 20_000_000)
    assert oversized.value.status_code == 413


def test_a_full_queue_is_a_rate_limit_until_the_stream_is_closed(serve: Serve) -> None:
    client = serve("scripted", "--slots", "1", "--queue", "0", "-c", "1024k").client()
    endless: dict[str, Any] = {"model": "scripted", "prompt": "#", "temperature": 0, "max_tokens": 10**6}
    with client.completions.create(**endless, stream=True), pytest.raises(openai.RateLimitError) as refused:
        client.chat.completions.create(**HI)
    assert refused.value.response.headers["retry-after"] == "1"
    assert client.with_options(max_retries=5).chat.completions.create(**HI).choices[0].message.content == "7🦀"


def test_embeddings_arrive_through_the_client_s_base64(serve: Serve) -> None:
    expected = json.loads((ROOT / "fixtures/embedding/expected.json").read_bytes())
    # Strict validation would refuse the base64 that the client itself asks for.
    client = openai.OpenAI(base_url=f"{serve('embedding', '--kv', 'f32').url}/v1", api_key="unused")
    found = client.embeddings.create(model="any", input=expected["texts"]).data
    for row, wanted in zip(found, expected["embeddings"]["64"], strict=True):
        assert sum(a * b for a, b in zip(row.embedding, wanted, strict=True)) == pytest.approx(1, abs=1e-3)


def test_prometheus_reads_the_metrics(serve: Serve) -> None:
    server = serve("scripted", "dense", "--alias", "scripted", "--alias", 'a"\\b')
    server.client().chat.completions.create(**HI)
    families = text_string_to_metric_families(urlopen(f"{server.url}/metrics").read().decode())
    samples = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert samples["tare_completion_tokens_total", "scripted"] == 9
    assert samples["tare_completion_tokens_total", 'a"\\b'] == 0
    assert samples["tare_first_token_seconds_count", "scripted"] == samples["tare_responses_total", "200"] == 1
