"""Describing the server's routes as an OpenAPI document."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from pydantic.json_schema import models_json_schema

from ultra_infer.serving.endpoint import RouteSpec
from ultra_infer.serving.open_inference.metadata import MODEL_VERSION
from ultra_infer.serving.service import ModelService
from ultra_infer.serving.worker.facts import SCHEMA_REFERENCE, TaskFacts

_RESPONSES = {"200": {"description": "The answer."}, "default": {"description": "An error."}}


def openapi_document(routes: Sequence[RouteSpec], service: ModelService) -> dict[str, Any]:
    """Return the document for these routes. The models' names are its examples, and their tasks add their schemas."""
    body_schemas = dict.fromkeys(route.body_schema for route in routes if route.body_schema)
    references, definitions = models_json_schema(
        [(schema, "validation") for schema in body_schemas], ref_template=SCHEMA_REFERENCE
    )
    schemas = definitions["$defs"]
    tasks = [model.facts for model in service.loaded_models()]
    item_body = _item_body(tasks, schemas)
    examples = {"name": list(service.slots), "version": [MODEL_VERSION]}

    paths = {}
    for route in routes:
        path = route.path.replace(":path", "")  # Only Starlette knows this mark of a parameter that may hold a slash.
        operation = {"summary": route.summary, "parameters": _path_parameters(path, examples), "responses": _RESPONSES}
        if route.body_schema:
            media_type = "multipart/form-data" if route.is_form else "application/json"
            content = {media_type: {"schema": references[route.body_schema, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        if route.takes_item:
            operation["requestBody"] = item_body
        paths[path] = {route.method.lower(): operation}

    return {
        "openapi": "3.1.0",
        "info": {"title": "ultra-infer", "version": version("ultra-infer")},
        "paths": paths,
        "components": {"schemas": schemas},
    }


def _path_parameters(path: str, examples: Mapping[str, list[str]]) -> list[dict[str, Any]]:
    return [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "examples": examples[name]}}
        for name in re.findall(r"{(\w+)}", path)
    ]


def _item_body(tasks: Sequence[TaskFacts], schemas: dict[str, Any]) -> dict[str, Any]:
    """Describe the body of the predict route, which is a file, JSON or a form. The tasks' own join `schemas`.

    If the served tasks take JSON of one schema alone, that is the route's, so that a generated client has its fields.
    """
    references = []
    for schema in (dict(task.request_schema) for task in tasks if task.request_schema):
        schemas |= schema.pop("$defs", {})
        name = schema["title"]
        while schemas.setdefault(name, schema) != schema:  # Two tasks have given different schemas one name.
            name += "_"
        reference = {"$ref": SCHEMA_REFERENCE.format(model=name)}
        if reference not in references:
            references.append(reference)

    json_schema: dict[str, Any] = {"anyOf": [*references, {}]}
    if len(references) == 1 and not any(task.takes_any_json for task in tasks):
        json_schema = references[0]

    file = {"type": "string", "format": "binary"}
    content = {
        "application/json": {"schema": json_schema},
        "application/octet-stream": {"schema": file},
        "multipart/form-data": {"schema": {"type": "object", "properties": {"file": file}}},
    }
    return {"required": True, "content": content}
