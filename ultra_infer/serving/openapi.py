"""Describing the server's routes as an OpenAPI document."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import pydantic
from pydantic.json_schema import models_json_schema

from ultra_infer.serving.endpoint import RouteSpec
from ultra_infer.serving.inference_protocol import MODEL_VERSION
from ultra_infer.serving.service import ModelService

_RESPONSES = {"200": {"description": "The answer."}, "default": {"description": "An error."}}


def openapi_document(routes: Sequence[RouteSpec], service: ModelService) -> dict[str, Any]:
    """Return the document for these routes. The models' names are its examples, and their tasks add their schemas."""
    item_schemas = _item_schemas(service)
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
            operation["requestBody"] = _json_body(references[route.body_schema, "validation"])
        if route.takes_item:
            operation["requestBody"] = _item_body(item_references)
        paths[path] = {route.method.lower(): operation}

    return {
        "openapi": "3.1.0",
        "info": {"title": "ultra-infer", "version": version("ultra-infer")},
        "paths": paths,
        "components": {"schemas": definitions["$defs"]},
    }


def _item_schemas(service: ModelService) -> list[type[pydantic.BaseModel]]:
    """Return the schemas of the JSON that the loaded tasks take at the predict route, each once."""
    schemas = []
    for model in service.loaded_models():
        schema = model.task.item_reader().request_schema
        if schema and schema not in schemas:
            schemas.append(schema)
    return schemas


def _path_parameters(path: str, examples: Mapping[str, list[str]]) -> list[dict[str, Any]]:
    return [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "examples": examples[name]}}
        for name in re.findall(r"{(\w+)}", path)
    ]


def _json_body(reference: dict[str, Any]) -> dict[str, Any]:
    return {"required": True, "content": {"application/json": {"schema": reference}}}


def _item_body(item_references: list[dict[str, Any]]) -> dict[str, Any]:
    """Describe the body of the predict route: JSON in one of the tasks' schemas, any other JSON, or a file."""
    any_json: dict[str, Any] = {}
    content = {
        "application/json": {"schema": {"anyOf": [*item_references, any_json]}},
        "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
    }
    return {"required": True, "content": content}
