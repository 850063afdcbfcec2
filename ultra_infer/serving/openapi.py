"""Describing the server's routes as an OpenAPI document."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from pydantic.json_schema import models_json_schema

from ultra_infer.serving.endpoint import RouteSpec
from ultra_infer.serving.inference_protocol import MODEL_VERSION
from ultra_infer.serving.service import ModelService
from ultra_infer.tasks.items import ItemReader

_RESPONSES = {"200": {"description": "The answer."}, "default": {"description": "An error."}}


def openapi_document(routes: Sequence[RouteSpec], service: ModelService) -> dict[str, Any]:
    """Return the document for these routes. The models' names are its examples, and their tasks add their schemas."""
    readers = [model.task.item_reader() for model in service.loaded_models() if model.speaks("predict")]
    item_schemas = list(dict.fromkeys(reader.request_schema for reader in readers if reader.request_schema))
    body_schemas = [route.body_schema for route in routes if route.body_schema]
    distinct_schemas = dict.fromkeys([*body_schemas, *item_schemas])
    references, definitions = models_json_schema(
        [(schema, "validation") for schema in distinct_schemas], ref_template="#/components/schemas/{model}"
    )
    item_references = [references[schema, "validation"] for schema in item_schemas]
    examples = {"name": list(service.descriptions), "version": [MODEL_VERSION]}

    paths = {}
    for route in routes:
        path = route.path.replace(":path", "")  # Only Starlette knows this mark of a parameter that may hold a slash.
        operation = {"summary": route.summary, "parameters": _path_parameters(path, examples), "responses": _RESPONSES}
        if route.body_schema:
            media_type = "multipart/form-data" if route.is_form else "application/json"
            content = {media_type: {"schema": references[route.body_schema, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        if route.takes_item:
            operation["requestBody"] = _item_body(item_references, readers)
        paths[path] = {route.method.lower(): operation}

    return {
        "openapi": "3.1.0",
        "info": {"title": "ultra-infer", "version": version("ultra-infer")},
        "paths": paths,
        "components": {"schemas": definitions["$defs"]},
    }


def _path_parameters(path: str, examples: Mapping[str, list[str]]) -> list[dict[str, Any]]:
    return [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "examples": examples[name]}}
        for name in re.findall(r"{(\w+)}", path)
    ]


def _item_body(item_references: list[dict[str, Any]], readers: Sequence[ItemReader]) -> dict[str, Any]:
    """Describe the body of the predict route, which is a file or JSON.

    If the served tasks take JSON of one schema alone, that is the route's, so that a generated client has its fields.
    """
    if len(item_references) == 1 and not any(map(_may_take_any_json, readers)):
        json_schema = item_references[0]
    else:
        any_json: dict[str, Any] = {}
        json_schema = {"anyOf": [*item_references, any_json]}

    content = {
        "application/json": {"schema": json_schema},
        "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
    }
    return {"required": True, "content": content}


def _may_take_any_json(reader: ItemReader) -> bool:
    """Tell whether a reader parses a body itself, with no schema. The default reader takes the body for a file."""
    return reader.request_schema is None and type(reader).from_body is not ItemReader.from_body
