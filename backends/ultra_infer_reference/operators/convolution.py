"""Convolutions, computed as matrix products."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import Array, along_axis, at_least_single, integers
from ultra_infer_reference.operators.registry import operator
from ultra_infer_reference.operators.windows import WindowAxis, split_padding, trailing, window_axes, window_elements

_MAX_PATCH_ELEMENTS = 2**22
"""Patches repeat an image once for each element of the kernel, so they are cut from a band of rows at a time."""


@operator("Conv")
def conv(
    x: Array, weights: Array, bias: Array | None = None, *, group: int, kernel_shape: Sequence[int] = (), **window: Any
) -> Array:
    if x.shape[1] != weights.shape[1] * group:
        raise ValueError(f"the input has {x.shape[1]} channels, but the weights take {weights.shape[1] * group}")
    axes = window_axes(x.shape[2:], weights.shape[2:], **window)
    output_shape = [axis.steps for axis in axes]
    filter_size = math.prod(weights.shape[1:])
    filters = at_least_single(weights).reshape(group, len(weights) // group, filter_size)

    result = np.empty((len(x), len(weights), *output_shape), filters.dtype)
    rows_per_band = max(1, _MAX_PATCH_ELEMENTS // max(1, group * filter_size * math.prod(output_shape[1:])))
    for index, image in enumerate(at_least_single(x)):
        elements = list(window_elements(image, axes))
        for first_row in range(0, output_shape[0], rows_per_band):
            rows = slice(first_row, first_row + rows_per_band)
            patches = np.stack([element[:, rows] for element in elements], axis=1)
            columns = patches.reshape(group, filter_size, math.prod(patches.shape[2:]))
            result[index, :, rows] = (filters @ columns).reshape(len(weights), *patches.shape[2:])
    return _with_bias(result, bias).astype(x.dtype, copy=False)


@operator("ConvTranspose")
def conv_transpose(
    x: Array, weights: Array, bias: Array | None = None, *, group: int, kernel_shape: Sequence[int] = (), **window: Any
) -> Array:
    """Each input element adds a scaled copy of the kernel to the output."""
    if x.shape[1] != len(weights):
        raise ValueError(f"the input has {x.shape[1]} channels, but the weights take {len(weights)}")
    axes = _transposed_axes(x.shape[2:], weights.shape[2:], **window)
    batch, channels = len(x), weights.shape[1] * group
    columns = at_least_single(x).reshape(batch, group, len(weights) // group, math.prod(x.shape[2:]))
    filters = at_least_single(weights).reshape(group, len(weights) // group, *weights.shape[1:])

    parts = (
        np.ascontiguousarray(trailing(filters, element).swapaxes(1, 2)) @ columns
        for element in np.ndindex(weights.shape[2:])
    )
    result = _overlap_add(parts, axes, (batch, channels), columns.dtype)
    return _with_bias(result, bias).astype(x.dtype, copy=False)


def _transposed_axes(
    lengths: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    auto_pad: str,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> list[WindowAxis]:
    """Return the axes of the convolution that this one transposes: their `length` is that of our output."""
    rank = len(lengths)
    axes = []
    for index, (steps, kernel) in enumerate(zip(lengths, kernel_shape, strict=True)):
        stride = strides[index] if strides else 1
        dilation = dilations[index] if dilations else 1
        unpadded = stride * (steps - 1) + (kernel - 1) * dilation + 1 + (output_padding[index] if output_padding else 0)
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[index - rank] if output_shape else steps * stride
            # An output that is longer than the kernels reach is filled at its end.
            before, after = split_padding(max(0, unpadded - length), auto_pad)
        else:
            before, after = (pads[index], pads[rank + index]) if pads and auto_pad != "VALID" else (0, 0)
            length = unpadded - before - after
        if length < 0:
            raise ValueError(f"the pads are larger than the {unpadded} elements of the output")
        axes.append(WindowAxis(length, kernel, stride, dilation, before, after, steps))
    return axes


@operator("Col2Im")
def col2im(columns: Array, image_shape: Array, block_shape: Array, **window: Any) -> Array:
    """This undoes the cutting of an image into patches, and adds where they overlap."""
    axes = window_axes(integers(image_shape), integers(block_shape), **window)
    channels = columns.shape[1] // math.prod(axis.kernel for axis in axes)
    shape = len(columns), channels, *(axis.kernel for axis in axes), *(axis.steps for axis in axes)
    blocks = at_least_single(columns).reshape(shape)
    parts = (blocks[:, :, *element] for element in np.ndindex(*integers(block_shape)))
    return _overlap_add(parts, axes, (len(columns), channels), blocks.dtype).astype(columns.dtype)


def _overlap_add(
    parts: Iterable[Array], axes: Sequence[WindowAxis], leading_shape: Sequence[int], dtype: np.dtype[Any]
) -> Array:
    """Return the sum of one part for each element of the kernel, each placed where that element would read."""
    canvas = np.zeros((*leading_shape, *(axis.pad_before + axis.length + axis.pad_after for axis in axes)), dtype)
    for element, part in zip(np.ndindex(*(axis.kernel for axis in axes)), parts, strict=True):
        place = trailing(canvas, [axis.slice_for(index) for axis, index in zip(axes, element, strict=True)])
        place += part.reshape(place.shape)
    return trailing(canvas, [slice(axis.pad_before, axis.pad_before + axis.length) for axis in axes])


def _with_bias(result: Array, bias: Array | None) -> Array:
    if bias is None:
        return result
    return np.asarray(result + along_axis(at_least_single(bias), 1, result.ndim))
