"""The geometry of a window that slides over the spatial axes of a tensor, as convolutions and pools have it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import Array


@dataclass(frozen=True)
class WindowAxis:
    """How a window moves along one axis."""

    length: int
    kernel: int
    stride: int
    dilation: int
    pad_before: int
    pad_after: int
    steps: int
    """How many places the window takes, which is the length of the output."""

    @property
    def overhang(self) -> int:
        """How far the last window reaches beyond the padding, as it can under `ceil_mode`."""
        reach = (self.steps - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return max(0, reach - self.pad_before - self.length - self.pad_after)

    def positions(self) -> Array:
        """Return the index in the input that each step (row) reads with each element of the kernel (column)."""
        starts = np.arange(self.steps) * self.stride - self.pad_before
        return starts[:, None] + np.arange(self.kernel) * self.dilation

    def slice_for(self, element: int) -> slice:
        """Return the slice of the padded input that one element of the kernel reads over all steps."""
        start = element * self.dilation
        return slice(start, start + self.steps * self.stride, self.stride)


def window_axes(
    lengths: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
) -> list[WindowAxis]:
    """Return how a window with these attributes moves along each spatial axis."""
    rank = len(lengths)
    if len(kernel_shape) != rank:
        raise ValueError(f"the kernel has {len(kernel_shape)} axes, but the input has {rank} spatial axes")
    axes = []
    for index, (length, kernel) in enumerate(zip(lengths, kernel_shape, strict=True)):
        stride = strides[index] if strides else 1
        dilation = dilations[index] if dilations else 1
        extent = (kernel - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            steps = -(-length // stride)
            before, after = split_padding(max(0, (steps - 1) * stride + extent - length), auto_pad)
        else:
            before, after = (pads[index], pads[rank + index]) if pads and auto_pad != "VALID" else (0, 0)
            steps = _count_steps(length, extent, stride, before, after, ceil_mode)
        axes.append(WindowAxis(length, kernel, stride, dilation, before, after, steps))
    return axes


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """Return the padding before and after. Only SAME_UPPER puts the larger part at the end."""
    smaller, larger = total // 2, total - total // 2
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def _count_steps(length: int, extent: int, stride: int, before: int, after: int, ceil_mode: int) -> int:
    room = before + length + after - extent
    steps = (-(-room // stride) if ceil_mode else room // stride) + 1
    if ceil_mode and (steps - 1) * stride >= before + length:
        steps -= 1  # A window may not start in the padding at the end.
    if steps < 0:
        raise ValueError(f"a window of {extent} does not fit into {before + length + after} padded elements")
    return steps


def window_elements(x: Array, axes: Sequence[WindowAxis], padding: Any = 0) -> Iterator[Array]:
    """Yield what each element of the kernel reads over all steps, in row-major order of the kernel.

    Each is a view with the shape of the output, so an operator loops over the kernel and never over the tensor.
    """
    widths = [(0, 0)] * (x.ndim - len(axes)) + [(axis.pad_before, axis.pad_after + axis.overhang) for axis in axes]
    padded = np.pad(x, widths, constant_values=padding) if np.any(widths) else x
    for element in itertools.product(*(range(axis.kernel) for axis in axes)):
        yield trailing(padded, [axis.slice_for(index) for axis, index in zip(axes, element, strict=True)])


def trailing(x: Array, indices: Sequence[slice | int]) -> Array:
    """Return the view that these indices select from the last axes."""
    selection: Any = (..., *indices)
    return np.asarray(x[selection])
