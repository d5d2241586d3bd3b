"""The `anthropic` client. `scripted` thinks `sum` and says `7🦀`, or without thinking says `ok END!`."""

from typing import Any, Literal

import anthropic
import pydantic
import pytest
from conftest import Serve, Server

QUESTION: dict[str, Any] = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
HI: dict[str, Any] = QUESTION | {"max_tokens": 2048, "extra_body": {"temperature": 0}}
THINK: dict[str, Any] = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


def connect(server: Server, key: str = "unused") -> anthropic.Anthropic:
    """One that checks every response against the specification's types."""
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True)


def test_a_reply_whole_and_streamed(serve: Serve) -> None:
    client = connect(serve("scripted"))
    whole = client.messages.create(**HI | THINK)
    with client.messages.stream(**HI | THINK) as stream:
        assert list(stream.text_stream) == ["7", "🦀"]
        streamed = stream.get_final_message()
    for message in whole, streamed:
        thought, said = message.content
        assert (thought.thinking, said.text, message.stop_reason) == ("sum", "7🦀", "end_turn")
        assert thought.signature and message.usage.output_tokens == 9
    counted = client.messages.count_tokens(**QUESTION | THINK).input_tokens
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (counted, 0)
    assert (streamed.usage.input_tokens, streamed.usage.cache_read_input_tokens) == (0, counted)


def test_the_beta_routes_and_a_stop_sequence(serve: Serve) -> None:
    beta = connect(serve("scripted")).beta.messages
    with beta.stream(**HI, stop_sequences=["!", "ND"]) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("ok E", "stop_sequence", "ND")
    assert beta.count_tokens(**QUESTION).input_tokens == message.usage.input_tokens


def test_a_call_and_its_result_go_back_into_the_conversation(serve: Serve, adder: str) -> None:
    client = connect(serve(adder))
    request = HI | {"tools": [{"name": "add", "input_schema": {"type": "object"}}]}

    def system(request_hash: str) -> list[Any]:
        return [{"type": "text", "text": text} for text in [f"x-anthropic-billing-header: cch={request_hash};", "Add."]]

    with client.messages.stream(**request, system=system("1a")) as stream:
        first = stream.get_final_message()
    call = first.content[1]
    assert (call.name, call.input, first.stop_reason) == ("add", {"a": 9}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "9"}
    messages = [*HI["messages"], {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = client.messages.create(**request | THINK | {"messages": messages}, system=system("2b"))
    assert second.content[-1].text == "7🦀"
    # All of the first prompt but its empty think block.
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens - 4


def test_a_reply_is_parsed_into_its_class(serve: Serve) -> None:
    class Answer(pydantic.BaseModel):
        colour: Literal["red", "green"]
        sure: bool

    assert isinstance(connect(serve("dense")).messages.parse(**HI, output_format=Answer).parsed_output, Answer)


def test_refusals_become_the_clients_own_errors(serve: Serve) -> None:
    server = serve("scripted", "-c", "64", "--api-key", "k")
    with pytest.raises(anthropic.AuthenticationError) as unknown:
        connect(server).messages.create(**HI)
    assert unknown.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 64 maximum"):
        connect(server, "k").messages.create(**HI, system="a b " * 100, stream=True)
