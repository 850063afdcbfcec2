"""Recipes for the operators that sample an image or a signal between its elements."""

import numpy as np

from ultra_infer.conformance.random_graphs.draft import FLOATS, Draft, as_size, require
from ultra_infer.conformance.random_graphs.recipes.registry import operator
from ultra_infer.ir.tensor import Array


@operator(8)
def resize(draft: Draft) -> None:
    x = draft.operand(("float32", "float16", "uint8", "int32"), range(2, 6))
    mode = draft.pick("nearest", "nearest", "linear", "linear", "cubic") if x.dtype in FLOATS else "nearest"
    transforms = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "tf_crop_and_resize"]
    if draft.opset >= 19:
        transforms.append("half_pixel_symmetric")
    transform = draft.maybe(draft.pick(*transforms), 0.8)
    resized = list(range(x.rank))[2 if x.rank > 2 else 0 :]
    if draft.chance(0.1):
        resized = [axis % x.rank for axis in draft.axes(x.rank)]
    names_axes = draft.opset >= 18 and draft.chance(0.3)
    listed = resized if names_axes else list(range(x.rank))

    absent = draft.literal([], "float32", 1) if draft.opset < 13 else None
    roi, scales, sizes = absent, absent, None
    if transform == "tf_crop_and_resize":
        # A float holds these bounds exactly, so a sample that falls between two elements is a true tie.
        starts = [draft.pick(0, 0.25, -0.375) if axis in resized else 0 for axis in listed]
        ends = [draft.pick(1, 0.75, 1.25) if axis in resized else 1 for axis in listed]
        roi = draft.literal(starts + ends, "float32")
    if transform == "tf_crop_and_resize" or draft.chance(0.5):
        sizes = draft.literal([draft.between(1, 9) if axis in resized else x.length(axis) for axis in listed])
    else:
        factors = (0.5, 0.75, 1, 1.25, 1.5, 2, 2, 3)
        chosen = [draft.pick(*factors) if axis in resized else 1 for axis in listed]
        # Where a scale leaves a length as it is, the specification's formula says 1, and its test data use the scale.
        for axis, factor in zip(listed, chosen, strict=True):
            require(factor == 1 or all(int(length * factor) != length for length in x.shape[axis]))
        scales = draft.literal(chosen, "float32")

    y = draft.op(
        "Resize",
        *(x, roi, scales, sizes),
        mode=mode,
        coordinate_transformation_mode=transform,
        nearest_mode=draft.pick(None, "round_prefer_ceil", "floor", "ceil") if mode == "nearest" else None,
        cubic_coeff_a=draft.maybe(-0.5) if mode == "cubic" else None,
        exclude_outside=draft.maybe(1, 0.3) if mode == "cubic" else None,
        antialias=draft.maybe(1, 0.2) if mode != "nearest" else None,
        extrapolation_value=draft.maybe(7.0) if transform == "tf_crop_and_resize" else None,
        keep_aspect_ratio_policy=draft.pick(None, "not_larger", "not_smaller") if sizes and names_axes else None,
        axes=listed if names_axes else None,
    )
    # Aligning the corners divides by the new length less one.
    require(y.shortest > 0 and (transform != "align_corners" or all(min(y.shape[axis]) > 1 for axis in resized)))


@operator(2)
def grid_sample(draft: Draft) -> None:
    x = draft.operand(["float32"], [4, 4, 5] if draft.opset >= 20 else [4])
    shape = [x.shape[0], *(draft.size() for _ in x.shape[2:]), as_size(x.rank - 2)]
    grid = draft.filled(shape, lambda lengths, _: draft.numpy_random.uniform(-1.4, 1.4, lengths).astype(x.dtype), 0.3)
    linear, cubic = ("linear", "cubic") if draft.opset >= 20 else ("bilinear", "bicubic")
    mode = draft.pick(None, linear, "nearest", cubic if x.rank == 4 else None)
    padding = draft.pick(None, "border", "reflection")
    draft.op("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=draft.maybe(1))


@operator(1)
def affine_grid(draft: Draft) -> None:
    batch, count = draft.between(1, 2), draft.pick(2, 2, 3)
    theta = draft.tensor("float32", [batch, count, count + 1], constant=0)
    size = draft.literal([batch, 1, *draft.several(count, 2, 4)])
    draft.op("AffineGrid", theta, size, align_corners=draft.maybe(1))


@operator(2)
def roi_align(draft: Draft) -> None:
    x = draft.operand(["float32"], [4])
    count = draft.size()
    extent = max(*x.shape[2], *x.shape[3])

    def boxes(lengths: tuple[int, ...], _: int) -> Array:
        corners = draft.numpy_random.uniform(0, extent, (lengths[0], 2, 2))
        return np.sort(corners, 1).reshape(lengths).astype(x.dtype)

    images = draft.filled(
        [count], lambda lengths, _: draft.numpy_random.randint(0, min(x.shape[0]), lengths).astype("int64")
    )
    draft.op(
        "RoiAlign",
        *(x, draft.filled([count, 4], boxes), images),
        mode=draft.pick(None, "avg", "max"),
        output_height=draft.between(1, 3),
        output_width=draft.between(1, 3),
        sampling_ratio=draft.pick(None, 1, 2),
        spatial_scale=draft.maybe(0.5),
        coordinate_transformation_mode=draft.pick(None, "half_pixel", "output_half_pixel"),
    )


@operator(1)
def fourier_transform(draft: Draft) -> None:
    require(draft.opset >= 17)
    x = draft.operand(["float32"], [2, 3])
    axis = draft.between(1, x.rank - 1)
    is_complex = x.rank == 3 and x.shape[2] == as_size(2)
    if is_complex:
        axis = 1
    else:
        x = draft.op("Unsqueeze", x, axes=[-1])
    inverse = draft.maybe(1, 0.3)
    onesided = None if is_complex or inverse else draft.maybe(1)
    length = draft.maybe(draft.literal(draft.between(2, 8)), 0.3)
    draft.op("DFT", x, length, axis=axis, inverse=inverse, onesided=onesided)
