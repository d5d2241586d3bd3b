"""Enforced calls in XML, on random weights, against a validator that knows nothing of the grammar."""

import json
import shutil
from pathlib import Path
from typing import Any

import jsonschema
import pytest
from conftest import ROOT, Serve

POINT = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"], "additionalProperties": False}
SHORT = {"type": "string", "maxLength": 6}
FORMATS = ["date", "time", "date-time", "duration", "email", "ipv4", "ipv6", "uuid", "uri"]
PARAMETERS: dict[str, Any] = {
    "lengths": SHORT | {"minLength": 2},
    "digits": {"type": "string", "pattern": r"^\d{3}$"},
    "anchors": SHORT | {"pattern": "^a[|$]|b$|c/d"},
    "choice": {"enum": ["true", "a b", "7"]},
    "mixed choice": {"enum": ["a", 1, None, [2]]},
    "integer": {"type": "integer", "minimum": -3, "maximum": 3},
    "flag": {"type": "boolean"},
    "optional": {"anyOf": [SHORT | {"pattern": "^x+$"}, {"type": "null"}]},
    "list": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2},
    "reference": {"$ref": "#/$defs/point", "description": "Where"},
    "either": {"anyOf": [{"$ref": "#/$defs/point"}, SHORT]},
    "all": {"allOf": [{"$ref": "#/$defs/short"}, {"enum": ["ab", "too long for it"]}]},
} | {name: {"type": "string", "format": name, "maxLength": 40} for name in FORMATS}


@pytest.fixture
def xml_model(tmp_path: Path) -> str:
    folder = shutil.copytree(ROOT / "fixtures/hybrid", tmp_path / "hybrid", ignore=shutil.ignore_patterns("*.gguf"))
    template = (ROOT / "fixtures/chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text("{# <tool_call><function= #}" + template)
    return str(folder)


def test_every_enforced_call_is_valid(serve: Serve, xml_model: str) -> None:
    client = serve(xml_model).client()
    for name, schema in PARAMETERS.items():
        parameters = {
            "type": "object",
            "properties": {"maybe": {"const": "so"}, name: schema},
            "required": [name],
            "additionalProperties": False,
            "$defs": {"point": POINT, "short": SHORT},
        }
        checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
        assert schema.get("format", "date") in checker.checkers
        replies = client.chat.completions.create(
            model="hybrid",
            messages=[{"role": "user", "content": "Hi"}],
            tools=[{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}],
            tool_choice="required",
            parallel_tool_calls=False,
            n=12,
            seed=1,
            temperature=3,
            extra_body={"top_k": 0, "top_p": 1, "enable_thinking": False},
        )
        for choice in replies.choices:
            (call,) = choice.message.tool_calls or []
            assert choice.finish_reason == "tool_calls" and not choice.message.content
            jsonschema.validate(json.loads(call.function.arguments), parameters, format_checker=checker)
