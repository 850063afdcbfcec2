"""The stub's stand-in for an .om file: an ONNX model, with atc's arguments in its metadata."""

import json
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

import ultra_infer as ui
from ultra_infer.graph import convert_floats
from ultra_infer_ascend.stub.machine import MisuseError

Shape = tuple[int, ...]

_KEY = "ultra_infer_ascend.stub"
_REAL_OM = b"IMOD"


def atc(arguments: Sequence[str]) -> Path:
    flags = dict(argument.removeprefix("--").partition("=")[::2] for argument in arguments)
    graph, output = ui.Graph.load(flags.pop("model")), flags.pop("output")
    if flags.get("precision_mode_v2", "fp16") == "fp16":
        graph = convert_floats(graph, "fp16")
    model = graph.copy_model()
    model.metadata_props.add(key=_KEY, value=json.dumps(flags))
    return graph.with_model(model).save(f"{output}.om").file()


class Compiled:
    def __init__(self, path: str) -> None:
        try:
            with Path(path).open("rb") as file:
                if file.read(4) == _REAL_OM:
                    raise MisuseError(
                        f"{path} is a real .om file, which only an NPU runs. Give the stub its ONNX model."
                    )
            self._graph = ui.Graph.load(path)
            self.runtime = ui.Runtime(ui.RuntimeOption(self._graph))
        except (OSError, ui.UltraInferError) as error:
            raise MisuseError(f"it takes ONNX models in place of .om files, and {error}") from error
        flags = json.loads(self._graph.metadata.get(_KEY, "{}"))
        given = dict(one.rpartition(":")[::2] for one in flags.get("input_shape", "").split(";") if one)
        self.ranges = [
            [
                _range(size)
                for size in (given[info.name].split(",") if given.get(info.name) else map(str, info.shape or ()))
            ]
            for info in self._graph.inputs
        ]
        self.inputs = [
            ui.TensorInfo(info.name, [low if low == high else -1 for low, high in ranges], info.dtype)
            for info, ranges in zip(self._graph.inputs, self.ranges, strict=True)
        ]
        self.batches = [gear[0] for gear in _gears(flags.get("dynamic_batch_size", "").replace(",", ";"))]
        self.sizes, self.dims = _gears(flags.get("dynamic_image_size", "")), _gears(flags.get("dynamic_dims", ""))
        self.gears = [self.filled([batch]) for batch in self.batches] + [self.filled(size) for size in self.sizes]
        self.gears += [self.filled(gear, shared=False) for gear in self.dims]
        self.last_shapes: list[Shape] = []

    def filled(self, sizes: Sequence[int], shared: bool = True) -> list[Shape]:
        """The inputs' shapes. Their dynamic dimensions take `sizes` in turn: each input anew if those are `shared`."""
        left, shapes = iter(sizes), []
        for info in self.inputs:
            left = iter(sizes) if shared else left
            shapes.append(tuple(next(left) if size < 0 else size for size in info.shape or ()))
        return shapes

    @cached_property
    def outputs(self) -> list[ui.TensorInfo]:
        """With gears, ACL gives the largest gear's shapes."""
        if not self.gears:
            return self._graph.outputs
        feeds = (
            {i.name: np.zeros(shape, i.dtype) for i, shape in zip(self.inputs, gear, strict=True)}
            for gear in self.gears
        )
        by_output = zip(*(self.runtime.infer(feed) for feed in feeds), strict=True)
        largest = [max(arrays, key=np.size) for arrays in by_output]
        return [
            ui.TensorInfo(i.name, array.shape, i.dtype) for i, array in zip(self._graph.outputs, largest, strict=True)
        ]

    def input_size(self, index: int) -> int:
        info = self.inputs[index]
        return max((math.prod(gear[index]) * info.dtype.itemsize for gear in self.gears), default=size_of(info))


def size_of(info: ui.TensorInfo) -> int:
    """0 where it is dynamic."""
    return math.prod(info.shape or ()) * info.dtype.itemsize if info.is_static else 0


def _range(size: str) -> tuple[int, int]:
    low, _, high = size.partition("~")
    return (0, -1) if size == "-1" else (int(low), int(high or low))


def _gears(text: str) -> list[list[int]]:
    return [[int(size) for size in gear.split(",")] for gear in text.split(";") if gear]
