"""The keys of a deployment file, which are also the keyword arguments of `load`."""

import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

from ultra_infer.base.errors import choose
from ultra_infer.base.importing import names_code
from ultra_infer.base.settings import StrictModel
from ultra_infer.compat.aliases import BACKEND_ALIASES
from ultra_infer.contract import option
from ultra_infer.contract.registry import canonical, names
from ultra_infer.deploy.serve_settings import ServeSettings
from ultra_infer.deploy.step_schema import ListedStep
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.runtime.residency import RESIDENCIES, Prefetch
from ultra_infer.runtime.signature import Expected
from ultra_infer.sources.paddlex import HpiConfig
from ultra_infer.tasks.registry import INSTALLED_TASKS, installed_name

VERSION = 1
CPU_LAYOUT, ACCELERATOR_LAYOUT = "cpu", "accelerator"
"""The values of `weight_layout`."""
TEXT_KEYS = ("name", "model", "revision", "labels", "sha256", "inputs", "outputs", "dumps", "host_tensors")
"""Their values are text even where they look like a number. A task's `Options` say the same of its own keys."""


def _choice_schema(*words: str, suffix: str = "") -> WithJsonSchema:
    """Return a schema with which editors offer these words, and accept them in any letter case."""
    alternatives = "|".join(map(_any_case_pattern, words))
    return WithJsonSchema({"type": "string", "pattern": f"^({alternatives}){suffix}$", "examples": list(words)})


def _any_case_pattern(word: str) -> str:
    return "".join(f"[{letter}{letter.upper()}]" if letter.isalpha() else letter for letter in word)


def _check_version(version: int) -> int:
    if version != VERSION:
        raise ValueError(f"this release reads version {VERSION}, got {version}. A later one needs a newer ultra-infer.")
    return version


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_residency(value: str) -> str:
    return choose("residency", value, RESIDENCIES)


def _parse_weight_layout(value: str) -> str:
    return choose("weight_layout", value, (CPU_LAYOUT, ACCELERATOR_LAYOUT))


def _parse_task(value: object) -> str | type:
    """Check an installed task's name. Code is only imported later, once it is known to be trusted."""
    if isinstance(value, type):
        return value
    if not isinstance(value, str):
        raise ValueError(f"a task is a name, file.py:Class, or the class itself; got {value!r:.60}")
    return value.strip() if names_code(value) else installed_name(value)


def _parse_use(value: object) -> str | dict[str, Any]:
    """Check only the form. A deployment that is written in place is checked as a deployment of its own."""
    value = _path_as_text(value)
    if isinstance(value, Mapping):
        return dict(value)
    if not isinstance(value, str) or not value:
        raise ValueError(
            f"give a YAML file, a hub id, a folder, a model file or a deployment's keys; got {value!r:.60}"
        )
    return value


def _check_use_names(uses: dict[str, Any]) -> dict[str, Any]:
    for name in uses:
        if not re.fullmatch(r"\w[\w-]*", name):
            raise ValueError(f"a name here is made of letters, digits, _ and -; got {name!r:.60}")
    return uses


def _offer_backends(schema: dict[str, Any]) -> None:
    schema["examples"] = [option.FASTEST, *sorted({*names(), *BACKEND_ALIASES.values()})]


def _offer_tasks(schema: dict[str, Any]) -> None:
    schema["examples"] = INSTALLED_TASKS.names()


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
PathText = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
Backend = Annotated[str, AfterValidator(option.parse_backend)]
Device = Annotated[str, AfterValidator(option.parse_device), _choice_schema(*option.DEVICES, suffix="(:[0-9]+)?")]
Precision = Annotated[str, AfterValidator(option.parse_precision), _choice_schema(*option.PRECISIONS)]
Defects = Annotated[str, AfterValidator(option.parse_defects), _choice_schema("apply", "ignore")]
_SHARE = {"type": "number", "minimum": 0, "maximum": 1}
Verify = Annotated[
    str | float,
    PlainValidator(option.parse_verify),
    WithJsonSchema({"anyOf": [{"enum": [option.VERIFY_FIRST, option.VERIFY_OFF]}, _SHARE, {"type": "boolean"}]}),
]
Fallback = Annotated[
    list[str],
    PlainValidator(lambda value: list(option.parse_fallback(value))),
    WithJsonSchema({"type": ["array", "string"], "items": {"type": "string"}}),
]
Residency = Annotated[str, AfterValidator(_parse_residency), _choice_schema(*RESIDENCIES)]
WeightLayout = Annotated[str, AfterValidator(_parse_weight_layout), _choice_schema(CPU_LAYOUT, ACCELERATOR_LAYOUT)]
TaskReference = Annotated[Any, PlainValidator(_parse_task), WithJsonSchema({"type": "string"})]
Use = Annotated[Any, PlainValidator(_parse_use), WithJsonSchema({"type": ["string", "object"]})]


class GraphSettings(StrictModel):
    """What each graph can set for itself. At the top level, these are the defaults of all graphs."""

    model: PathText | None = None
    """A hub id, a folder or a model file. A path is relative to this file."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    backend: Backend | None = Field(None, json_schema_extra=_offer_backends)
    """A backend's name, or fastest. Without it, the best-ranked one that accepts the model."""
    device: Device | None = None
    """cpu (the default), gpu or npu, with an optional index: gpu:1."""
    precision: Precision | None = None
    """Without it, the model computes in the types that it states."""
    threads: Annotated[int | None, AfterValidator(option.parse_threads)] = None
    """Without it, or with -1, one for each core."""
    shapes: dict[str, Shapes] = Field(default_factory=dict)
    """By input: one fixed shape, or its min, opt and max."""
    backend_options: dict[Annotated[str, AfterValidator(canonical)], dict[str, Any]] = Field(default_factory=dict)
    """By backend: that engine's own settings."""
    defects: Defects | None = None
    """ignore switches off the protection against an engine's known defects."""
    verify: Verify | None = None
    """Which answers other backends check: the first (the default), also a share of the later ones, or off."""
    fallback: Fallback | None = None
    """The backends, in order, that may take the nodes which the chosen backend refuses."""


class RoleSettings(GraphSettings, Expected):
    """One of `graphs`."""


class DeploymentSettings(GraphSettings):
    """An ultra-infer deployment."""

    version: Annotated[int, AfterValidator(_check_version)] = VERSION
    """The version of this format."""
    name: str | None = None
    """What to call the deployment. Without it, the file's stem."""
    task: TaskReference | None = Field(None, json_schema_extra=_offer_tasks)
    """An installed task's name, file.py:Class or package.module:Class. It is needed where the model does not say."""
    uses: Annotated[dict[str, Use], AfterValidator(_check_use_names)] = Field(default_factory=dict)
    """For a pipeline: the deployments that it calls, by name. Each is a source, or is written in place."""
    trust_code: bool = False
    """Whether a deploy.yaml inside a model folder or a hub repository may name Python code."""
    graphs: dict[str, RoleSettings] = Field(default_factory=dict)
    """By role, in place of model."""
    weight_layout: WeightLayout | None = None
    """What a language model's quantised weights are laid out for. Without it, the device that it runs on."""
    residency: Residency = "resident"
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
    preprocess: Annotated[list[ListedStep], Field(fail_fast=True)] | None = None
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
        if self.model is None and not self.graphs and not self.uses:
            raise ValueError("the key `model` is required: a hub id, a folder or a model file")
        return self


def json_schema() -> str:
    """Return the content of configs/schema.json."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **DeploymentSettings.model_json_schema()}
    schema["anyOf"] = [{"required": [key]} for key in ("model", "graphs", "uses")]
    return json.dumps(schema, indent=2) + "\n"
