"""What to run, and how."""

import copy
import os
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypeVar

import pydantic

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ConfigError, ModelError, choose, suggest
from ultra_infer.base.settings import parse_settings
from ultra_infer.compat.option_calls import OptionCalls
from ultra_infer.contract import discovery
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.shapes import ShapeRange

DEVICES = ("cpu", "gpu", "npu")
FLOAT_PRECISIONS = ("fp32", "fp16", "bf16")
PRECISIONS = (*FLOAT_PRECISIONS, "int8", "int4")
FASTEST = "fastest"
MAX_THREADS = 1024


class _Unset(str):
    __slots__ = ()


USUAL_DEVICE = _Unset("cpu")
"""The CPU, unless the backend that is named never uses one."""

Settings = TypeVar("Settings", bound=pydantic.BaseModel)


@dataclass(slots=True)
class RuntimeOption(OptionCalls):
    """Mutable; a `Runtime` checks it and keeps a snapshot. docs/runtime.md describes each field."""

    model: str | os.PathLike[str] | bytes | Graph | None = None
    _: KW_ONLY
    backend: str | None = None
    device: str = USUAL_DEVICE
    precision: str | None = None
    threads: int | None = None
    shapes: dict[str, Any] = field(default_factory=dict)
    backend_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    defects: str = "apply"
    program_cache: bool = True
    rebuild: bool = True
    _parsed: tuple[object, Graph] | None = field(default=None, init=False, repr=False, compare=False)

    def snapshot(self) -> Self:
        """A checked copy, in which every value has its one standard spelling."""
        for name in ("shapes", "backend_options"):
            if not isinstance(getattr(self, name), Mapping):
                raise ConfigError(f"{name} must be a mapping by name, got {getattr(self, name)!r}")
        backend = None if self.backend is None else parse_backend(self.backend)
        return replace(
            self,
            model=_parse_model(self.model),
            backend=backend,
            device=usual_device(backend) if isinstance(self.device, _Unset) else parse_device(self.device),
            precision=None if self.precision is None else parse_precision(self.precision),
            threads=parse_threads(self.threads),
            shapes={name: ShapeRange.parse(value) for name, value in self.shapes.items()},
            backend_options=parse_backend_options(self.backend_options),
            defects=parse_defects(self.defects),
        )

    @property
    def device_kind(self) -> str:
        return self.device.partition(":")[0]

    @property
    def device_index(self) -> int:
        return int(self.device.partition(":")[2] or 0)

    @property
    def model_format(self) -> str:
        """The file's suffix where a backend reads that as a format of its own, else '.onnx'."""
        if isinstance(self.model, str | os.PathLike):
            suffix = Path(self.model).suffix.lower()
            if suffix == ".onnx" or suffix in discovery.formats():
                return suffix
        return ".onnx"

    def graph(self) -> Graph:
        """The ONNX model, however it was given. A file is parsed once."""
        if isinstance(self.model, Graph):
            return self.model
        if self.model is None or self.model_format != ".onnx":
            raise ModelError(f"this needs an ONNX model, and got {self.model!s}")
        if self._parsed is None or self._parsed[0] is not self.model:
            self._parsed = (self.model, Graph.load(self.model))
        return self._parsed[1]

    def drop_parsed_graph(self) -> None:
        """Free the graph that `graph()` has parsed, with the weights inside it. A later call parses it again."""
        self._parsed = None

    def settings(self, backend: str, schema: type[Settings]) -> Settings:
        """One backend's part of `backend_options`, checked. An unknown key is an error."""
        return parse_settings(schema, self.backend_options.get(backend, {}), ("backend_options", backend))

    def cache(self) -> Cache:
        return Cache(rebuild=self.rebuild)

    def cache_key(self) -> dict[str, object]:
        """The model's content and every setting that can change what an engine makes of it."""
        if self.model_format == ".onnx":
            content = [self.graph().digest]
        else:
            path = Path(str(self.model))  # Such a format may keep its weights under the same stem.
            content = [Cache().digest(file) for file in (path, path.with_suffix(".bin")) if file.is_file()]
        skipped = ("model", "backend", "program_cache", "rebuild", "_parsed")
        return {"model": content} | {f.name: getattr(self, f.name) for f in fields(self) if f.name not in skipped}


def usual_device(backend: str | None) -> str:
    return "cpu" if backend is None or backend == FASTEST else discovery.import_backend(backend).devices[0]


def _parse_model(model: object) -> Path | bytes | Graph | None:
    if isinstance(model, str | os.PathLike):
        return Path(model).expanduser().absolute()
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if model is None or isinstance(model, Graph):
        return model
    raise ConfigError(f"model must be a path, ONNX bytes or a Graph, got {type(model).__name__}")


def parse_backend(value: object) -> str:
    return FASTEST if str(value).strip().lower() == FASTEST else discovery.canonical(value, also=[FASTEST])


def parse_precision(value: object) -> str:
    return choose("precision", value, PRECISIONS)


def parse_defects(value: object) -> str:
    return choose("value for defects", value, ("apply", "ignore"))


def parse_device(value: object) -> str:
    kind, colon, index = str(value).strip().lower().partition(":")
    if kind not in DEVICES:
        mend = "Did you mean 'gpu'?" if kind == "cuda" else suggest(kind, DEVICES)
        raise ConfigError(f"unknown device {value!r}. {mend}")
    if colon and not re.fullmatch(r"[0-9]{1,4}", index):
        raise ConfigError(f"a device's index is a number from 0, as in '{kind}:1'; got {value!r}")
    return f"{kind}:{int(index)}" if colon and int(index) else kind


def parse_threads(value: object) -> int | None:
    """None leaves the count to the backend, and so does FastDeploy's -1."""
    if value is None or value == -1:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= MAX_THREADS:
        raise ConfigError(f"threads must be from 1 to {MAX_THREADS}, or -1 for automatic; got {value!r}")
    return int(value)


def parse_backend_options(value: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    merged: dict[str, dict[str, Any]] = {}
    for name, settings in value.items():
        if not isinstance(settings, Mapping):
            raise ConfigError(
                f"backend_options holds settings under a backend's name, as in "
                f"{{'BACKEND': {{{name!r}: {settings!r}}}}}"
            )
        merged.setdefault(discovery.canonical(name), {}).update(copy.deepcopy(dict(settings)))
    return merged
