"""Weights in fewer bits, rounded in blocks along each row, with standard operators to read them."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx

from ultra_infer.graph.builder import GraphBuilder
from ultra_infer.ir.node import Node
from ultra_infer.ir.tensor import Array

_BLOCKS = {"int8": (64, 32, 16), "int4": (32, 16)}
"""The first that divides a row is used."""
_MIDDLE = 128
_RANGES = np.array([1.04, 1, 0.96, 0.92, 0.88, 0.84], np.float32)
"""As shares of a block's own. A narrower one clips the extremes, and rounds the rest more finely."""
_VALUES_AT_ONCE = 2**16
"""So that the temporaries stay in the CPU's cache."""


class Matrix:
    """Weights of [outputs, inputs], written at once in `precision`."""

    def __init__(self, g: GraphBuilder, values: Array, precision: str) -> None:
        self._g, self._precision, self._width = g, precision, values.shape[1]
        self._block = 0
        if precision in _BLOCKS:
            self._block = next((size for size in _BLOCKS[precision] if self._width % size == 0), self._width)
            parts = _quantise(values, self._block, precision)
            self._names = [g.weight(name, part) for name, part in zip(("weight", "scale", "zero"), parts, strict=True)]
        else:
            self._names = [g.weight("weight", values.astype(np.float16) if precision == "fp16" else values)]

    def project(self, x: str) -> str:
        g, weight = self._g, self._names[0]
        if self._block:
            weight = g.op("DequantizeLinear", *self._names, axis=1, block_size=self._block)
        elif self._precision == "fp16":
            weight = g.op("Cast", weight, to=onnx.TensorProto.FLOAT)
        return g.op("MatMul", x, g.op("Transpose", weight, perm=[1, 0]))

    def look_up(self, ids: str) -> str:
        """The rows of [batch, tokens]. Only those are widened. Not for int4, which Gather does not take."""
        g, rows = self._g, self._g.op("Gather", self._names[0], ids)
        if self._precision == "fp32":
            return rows
        rows = g.op("Cast", rows, to=onnx.TensorProto.FLOAT)
        if not self._block:
            return rows
        blocks = g.op("Reshape", g.op("Sub", rows, float(_MIDDLE)), [0, 0, self._width // self._block, self._block])
        scaled = g.op("Mul", blocks, g.op("Unsqueeze", g.op("Gather", self._names[1], ids), [3]))
        return g.op("Reshape", scaled, [0, 0, self._width])


def _quantise(values: Array, block: int, precision: str) -> tuple[Array, Array, Array]:
    blocks = values.reshape(-1, block)
    steps, scales, zeros = np.empty(blocks.shape, np.uint8), np.empty(len(blocks), "f"), np.empty(len(blocks), np.uint8)
    count, rounding = max(_VALUES_AT_ONCE // block, 1), _to_8_bits if precision == "int8" else _to_4_bits
    for start in range(0, len(blocks), count):
        part = slice(start, start + count)
        # With a block in each column, NumPy's inner loops are long.
        rounded, scales[part], zeros[part] = rounding(np.ascontiguousarray(blocks[part].T))
        steps[part] = rounded.T
    dtype, rows = np.uint8 if precision == "int8" else ml_dtypes.uint4, (len(values), -1)
    return steps.reshape(rows).view(dtype), scales.reshape(rows), zeros.reshape(rows).view(dtype)


def _to_8_bits(blocks: Array) -> tuple[Array, Array, Array]:
    """Symmetric around the middle of a byte."""
    scale = _positive(np.abs(blocks).max(0) / 127)
    return np.rint(blocks / scale) + _MIDDLE, scale, np.array(_MIDDLE)


def _to_4_bits(blocks: Array) -> tuple[Array, Array, Array]:
    """Of several ranges, each with the scale that then fits best, the one with the least squared error."""
    low, high = blocks.min(0, initial=0), blocks.max(0, initial=0)
    widths = _positive((high - low) / 15) * _RANGES[:, None]
    zeros = np.rint(7.5 - (high + low) / 2 / widths).clip(0, 15)

    def rounded(width: Array, zero: Array) -> Array:
        steps: Array = np.rint(blocks / width)
        np.minimum(np.maximum(steps, -zero, out=steps), 15 - zero, out=steps)
        return steps

    sums = np.array(
        [[np.einsum("ij,ij->j", steps, one) for one in (blocks, steps)] for steps in map(rounded, widths, zeros)]
    )
    scales = sums[:, 0] / _positive(sums[:, 1])
    best = (scales * sums[:, 0]).argmax(0), np.arange(blocks.shape[1])
    return rounded(widths[best], zeros[best]) + zeros[best], _positive(scales[best]), zeros[best]


def _positive(values: Array) -> Array:
    """A block of zeros needs a scale too."""
    return np.where(values > 0, values, np.float32(1))


@dataclass(frozen=True)
class QuantisedProjection:
    """A MatMul by the transpose of stored weights of [outputs, inputs], in blocks along the inputs."""

    weight: str
    scale: str
    zero: str
    shape: tuple[int, ...]
    bits: int
    block: int
    centred: bool
    """Every zero point is the middle of the range."""


def quantised_projection(node: Node) -> QuantisedProjection | None:
    turn = node.producer(1) if node.op_type == "MatMul" else None
    read = turn.producer(0) if turn and turn.op_type == "Transpose" and turn.attribute("perm", []) == [1, 0] else None
    if read is None or read.op_type != "DequantizeLinear" or read.attribute("axis", 1) != 1:
        return None
    kind, block = read.stored_type(0), read.attribute("block_size", 0)
    bits = {onnx.TensorProto.UINT8: 8, onnx.TensorProto.UINT4: 4}.get(kind or 0)  # type: ignore[call-overload]
    if not (bits and block and read.stored_type(1) == onnx.TensorProto.FLOAT and read.stored_type(2) == kind):
        return None
    shape = read.shape(0) or ()
    centred = bits == 8 and bool(np.all(read.constant(2) == _MIDDLE))
    weight, scale, zero = read.proto.input
    return None if shape[1] % block else QuantisedProjection(weight, scale, zero, shape, bits, block, centred)
