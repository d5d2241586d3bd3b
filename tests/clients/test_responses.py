"""The `openai` client on `/v1/responses`. `scripted` thinks `sum` and says `7🦀`."""

from typing import Any, Literal

import openai
import pydantic
import pytest
from conftest import Respell, Serve

HI: dict[str, Any] = {"model": "any", "input": [{"role": "user", "content": "Hi"}], "temperature": 0}
NO_THINK: dict[str, Any] = {"reasoning": {"effort": "none"}}
ADD = {"type": "function", "name": "add", "parameters": {"type": "object"}, "strict": False}


def test_a_reply_whole_and_streamed(serve: Serve) -> None:
    client = serve("scripted").client()
    whole = client.responses.create(**HI, instructions="Add.")
    with client.responses.stream(**HI, instructions="Add.") as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    assert snapshots == ["7", "7🦀"]
    for response in whole, streamed:
        assert (response.status, response.output[0].content[0].text, response.output_text) == (
            "completed",
            "sum",
            "7🦀",
        )
    assert streamed.usage.input_tokens_details.cached_tokens == whole.usage.input_tokens

    *_, last = client.responses.create(**HI, max_output_tokens=2, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")


def test_a_call_and_its_result_go_back_into_the_conversation(serve: Serve, adder: str) -> None:
    client = serve(adder).client()
    request = HI | {"tools": [ADD], "parallel_tool_calls": False}
    with client.responses.stream(**request | NO_THINK) as stream:
        first = stream.get_final_response()
    _, call = first.output
    assert (call.type, call.name, call.arguments) == ("function_call", "add", '{"a": 9}')
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "9"}
    second = client.responses.create(**request | {"input": [*HI["input"], *first.output, result]})
    assert second.output_text == "7🦀"
    # All of the first prompt but its empty think block.
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 4


def test_a_custom_tool_in_a_namespace(serve: Serve, respelled: Respell) -> None:
    model = respelled({"7": '<tool_call>\n{"name": "files.patch", "arguments": {"input": "a\\nb"}}\n</tool_call>'})
    tool = {
        "type": "namespace",
        "name": "files",
        "description": "Edits.",
        "tools": [{"type": "custom", "name": "patch"}],
    }
    events = list(serve(model).client().responses.create(**HI, tools=[tool], stream=True))
    assert [event.input for event in events if event.type == "response.custom_tool_call_input.done"] == ["a\nb"]
    call = events[-1].response.output[1]
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", "a\nb")


def test_a_reply_is_parsed_into_its_class(serve: Serve) -> None:
    class Answer(pydantic.BaseModel):
        colour: Literal["red", "green"]
        sure: bool

    parsed = serve("dense").client().responses.parse(**HI | NO_THINK, text_format=Answer).output_parsed
    assert isinstance(parsed, Answer)


def test_refusals_become_the_clients_own_errors(serve: Serve) -> None:
    server = serve("scripted", "-c", "64")
    with pytest.raises(openai.BadRequestError) as stored:
        server.client().responses.create(**HI, previous_response_id="resp_1")
    assert stored.value.param == "previous_response_id"
    long = HI | {"input": "a b " * 100}
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        server.client().responses.create(**long)
    # Not the strict client, whose list of codes lacks the one that Codex looks for.
    *_, last = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").responses.create(**long, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
