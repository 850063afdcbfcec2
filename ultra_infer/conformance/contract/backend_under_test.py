"""This module defines the object through which a contract case loads models on the backend that is being tested."""

import dataclasses
import itertools
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import onnx

from ultra_infer.conformance.contract.sample_models import parse_model
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.runtime import Runtime
from ultra_infer.runtime.selection import candidates


class BackendUnderTest:
    """The backend that `option` names, with a scratch `folder` for one case.

    Every runtime that the case loads is put on `cleanup`, so the case need not close it.
    """

    def __init__(self, option: RuntimeOption, folder: Path, cleanup: ExitStack) -> None:
        candidate = candidates(option)[0]
        self.option = option
        self.folder = folder
        self.name = candidate.name
        self.support = candidate.support
        """The precisions and dtypes that the backend claims for the option's device."""
        self._cleanup = cleanup
        self._file_numbers = itertools.count()

    def load(self, source: str | onnx.ModelProto | Path, **option_changes: Any) -> Runtime:
        """Return a runtime for `source`, which is a graph in ONNX's text format, a model, or a file."""
        path = source if isinstance(source, Path) else self.save(source)
        option = dataclasses.replace(self.option, model=path, **option_changes)
        return self._cleanup.enter_context(Runtime(option))

    def save(self, source: str | onnx.ModelProto, file_name: str = "") -> Path:
        """Write a graph in ONNX's text format, or a model, into the scratch folder, and return its path."""
        model = parse_model(source) if isinstance(source, str) else source
        path = self.folder / (file_name or f"model-{next(self._file_numbers)}.onnx")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(model.SerializeToString())
        return path


def infer_directly(runtime: Runtime, inputs: Mapping[str, Array]) -> list[Array]:
    """Call `infer` on the runtime's backend itself, so that the runtime neither reorders nor copies the inputs."""
    with runtime.loaded_backend.handle as backend:
        return backend.infer(inputs)
