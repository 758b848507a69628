"""The OpenAPI document, laid out for reading."""

import json
import re
from collections.abc import Mapping
from typing import Any

_Node = Mapping[str, Any]
_LIMITS = ("default", "minimum", "maximum", "maxLength", "pattern")


def contents(document: Any) -> _Node:
    return {
        "info": document["info"],
        "routes": [_route(document, path, item) for path, item in document["paths"].items()],
        "schemas": {name: _shape(schema) for name, schema in document["components"]["schemas"].items()},
    }


def _route(document: _Node, path: str, item: _Node) -> _Node:
    operation = item["get"]
    parameters = [*item.get("parameters", []), *operation.get("parameters", [])]
    responses = sorted(operation["responses"].items())
    return {
        "path": path,
        "anchor": "-".join(["get", *re.findall(r"\w+", path)]),
        "summary": operation["summary"],
        "description": operation.get("description") or item.get("description", ""),
        "parameters": [_parameter(_follow(document, each)) for each in parameters],
        "responses": [_response(status, _follow(document, each)) for status, each in responses],
    }


def _follow(document: _Node, node: _Node) -> _Node:
    if "$ref" not in node:
        return node
    target = document
    for step in node["$ref"].split("/")[1:]:
        target = target[step]
    return target


def _parameter(parameter: _Node) -> _Node:
    return {
        **_shape(parameter["schema"]),
        "name": parameter["name"],
        "where": parameter["in"],
        "required": parameter.get("required", False),
        "description": parameter.get("description", ""),
    }


def _response(status: str, response: _Node) -> _Node:
    bodies = {media: _shape(body["schema"]) for media, body in response.get("content", {}).items()}
    return {"status": status, "description": response["description"], "bodies": bodies}


def _shape(schema: _Node) -> _Node:
    """An array is described by its items. `parts` are the schemas that it combines or maps to."""
    if isinstance(schema.get("items"), Mapping):
        items = _shape(schema["items"])
        description = schema.get("description", items["description"])
        return {**items, "type": f"array of {items['type']}".strip(), "description": description}
    kinds, values = schema.get("type", []), schema.get("additionalProperties")
    parts = [part for key in ("allOf", "oneOf", "anyOf") for part in schema.get(key, [])]
    words = [kinds if isinstance(kinds, str) else " or ".join(kinds)]
    if isinstance(values, Mapping):
        words, parts = [*words, "of"], [*parts, values]
    required = schema.get("required", [])
    return {
        "type": " ".join(words),
        "ref": schema.get("$ref", "").rpartition("/")[2],
        "description": schema.get("description", ""),
        "choices": [
            each if each and isinstance(each, str) else json.dumps(each) for each in schema.get("enum", [])
        ],
        "limits": {name: schema[name] for name in _LIMITS if name in schema},
        "fields": [
            (name, name in required, _shape(each)) for name, each in schema.get("properties", {}).items()
        ],
        "joined_by": "and" if "allOf" in schema else "or",
        "parts": list(map(_shape, parts)),
    }
