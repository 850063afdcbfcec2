"""The keys of a deployment file, which are also the keyword arguments of `load`."""

import json
import os
from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

from ultra_infer.base.errors import choose
from ultra_infer.base.settings import StrictModel
from ultra_infer.compat.aliases import BACKEND_ALIASES
from ultra_infer.contract import option
from ultra_infer.contract.registry import canonical, names
from ultra_infer.deploy.serve_settings import ServeSettings
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.media.steps import Step
from ultra_infer.runtime.residency import RESIDENCIES, Prefetch
from ultra_infer.runtime.signature import Expected
from ultra_infer.sources.paddlex import HpiConfig

VERSION = 1
TASKS = ("tensor", "chain", "classify", "detect", "segment", "ocr", "embed", "generate", "diffuse")
TEXT_KEYS = (
    "name",
    "model",
    "revision",
    "labels",
    "sha256",
    "inputs",
    "outputs",
    "dumps",
    "host_tensors",
    "prefix",
    "negative_prompt",
    "stop",
)
"""Their values are text even where they look like a number."""


def _any_case(*words: str, then: str = "") -> WithJsonSchema:
    """Editors offer the words, and accept them in any letter case."""
    spelt = "|".join("".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in word) for word in words)
    return WithJsonSchema({"type": "string", "pattern": f"^({spelt}){then}$", "examples": list(words)})


def _check_version(version: int) -> int:
    if version != VERSION:
        raise ValueError(f"this release reads version {VERSION}, got {version}. A later one needs a newer ultra-infer.")
    return version


_SHAPE = {"type": "array", "items": {"type": "integer", "minimum": 0}}
_RANGE = {
    "type": "object",
    "properties": dict.fromkeys(("min", "opt", "max"), _SHAPE),
    "required": ["min", "max"],
    "additionalProperties": False,
}
Shapes = Annotated[
    ShapeRange,
    PlainValidator(ShapeRange.parse),
    WithJsonSchema({"anyOf": [_RANGE, _SHAPE, {"type": "array", "items": _SHAPE, "minItems": 3, "maxItems": 3}]}),
]
PathText = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)
]


class GraphSettings(StrictModel):
    """What each graph can set for itself. At the top level, these are the defaults of all graphs."""

    model: PathText | None = None
    """A hub id, a folder or a model file. A path is relative to this file."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    backend: Annotated[str, AfterValidator(option.parse_backend)] | None = Field(
        None, json_schema_extra=lambda schema: schema.update(examples=[option.FASTEST, *_backends()])
    )
    """A backend's name, or fastest. Without it, the best-ranked one that accepts the model."""
    device: (
        Annotated[str, AfterValidator(option.parse_device), _any_case(*option.DEVICES, then="(:[0-9]+)?")] | None
    ) = None
    """cpu (the default), gpu or npu, with an optional index: gpu:1."""
    precision: Annotated[str, AfterValidator(option.parse_precision), _any_case(*option.PRECISIONS)] | None = None
    """Without it, the model computes in the types that it states."""
    threads: Annotated[int | None, AfterValidator(option.parse_threads)] = None
    """Without it, or with -1, one for each core."""
    shapes: dict[str, Shapes] = Field(default_factory=dict)
    """By input: one fixed shape, or its min, opt and max."""
    backend_options: dict[Annotated[str, AfterValidator(canonical)], dict[str, Any]] = Field(default_factory=dict)
    """By backend: that engine's own settings."""
    defects: Annotated[str, AfterValidator(option.parse_defects), _any_case("apply", "ignore")] | None = None
    """ignore switches off the protection against an engine's known defects."""


class RoleSettings(GraphSettings, Expected):
    """One of `graphs`."""


class Deployment(GraphSettings):
    """An ultra-infer deployment."""

    version: Annotated[int, AfterValidator(_check_version)] = VERSION
    """The version of this format."""
    name: str | None = None
    """What to call the deployment. Without it, the file's stem."""
    task: Annotated[str, AfterValidator(lambda v: choose("task", v, TASKS)), _any_case(*TASKS)] | None = None
    """Needed only where the model does not say."""
    graphs: dict[str, RoleSettings] = Field(default_factory=dict)
    """By role, in place of model."""
    residency: Annotated[
        str, AfterValidator(lambda v: choose("residency", v, RESIDENCIES)), _any_case(*RESIDENCIES)
    ] = "resident"
    """When graphs are loaded and released."""
    prefetch: Prefetch = Prefetch()
    program_cache: bool | list[str] = True
    """Whose compiled programs are cached: all, none, or the roles that start with one of these."""
    host_tensors: PathText | None = None
    """A safetensors file, whose tensors serve as the inputs of those names."""
    dumps: list[str] = Field(default_factory=list)
    """Roles, or their inputs and outputs, to save beside the results."""
    hpi_config: HpiConfig | None = None
    """PaddleX's spelling of backend, threads, precision and shapes. Those keys win over it."""
    batch_size: int | None = Field(None, ge=1, le=4096)
    """How many items batch_predict runs at once."""
    preprocess: list[Step] | None = None
    """Without it, the steps come from the model's own config."""
    labels: PathText | list[str] | None = None
    """The class names in order: a list, or a file with one on each line."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The task's own settings."""
    serve: ServeSettings = ServeSettings()
    """How the server queues and batches this deployment's requests."""
    rebuild: bool = True
    """With false, whatever `ultra-infer prepare` has not cached is an error, and nothing is downloaded."""

    @pydantic.model_validator(mode="after")
    def _has_a_model(self) -> Self:
        if self.model is None and not self.graphs:
            raise ValueError("the key `model` is required: a hub id, a folder or a model file")
        return self


def _backends() -> list[Any]:
    return sorted({*names(), *BACKEND_ALIASES.values()})


def json_schema() -> str:
    """What configs/schema.json holds."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Deployment.model_json_schema()}
    return json.dumps(schema | {"anyOf": [{"required": ["model"]}, {"required": ["graphs"]}]}, indent=2) + "\n"
