"""The operators that normalise a tensor. All compute in float64, whatever their `stash_type` allows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import Array, as_double, dtype_of, positive_axis
from ultra_infer_reference.operators.registry import operator


def _mean(x: Array, axes: Sequence[int]) -> Any:
    return x.sum(tuple(axes), keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """Return the mean and the population variance over these axes, which are kept."""
    mean = _mean(as_double(x), axes)
    return mean, _mean(np.square(as_double(x) - mean), axes)


def _standardised(x: Array, axes: Sequence[int], epsilon: float) -> Any:
    mean, variance = _moments(x, axes)
    return (as_double(x) - mean) / np.sqrt(variance + epsilon)


def _per_channel(values: Array, x: Array) -> Array:
    """Return a parameter so that it broadcasts from the channel axis on. A vector `x` has a single channel."""
    if x.ndim == 1:
        return as_double(values)
    return as_double(values).reshape(values.shape + (1,) * (x.ndim - 1 - values.ndim))


@operator("BatchNormalization", since=14)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> tuple[Array, ...]:
    """In training mode, the batch's own statistics are used, and the updated running ones are returned too."""
    if not training_mode:
        return (_normalised_by(x, scale, bias, mean, variance, epsilon),)
    batch_mean, batch_variance = _batch_statistics(x, mean.shape)
    return (
        _normalised_by(x, scale, bias, batch_mean, batch_variance, epsilon),
        (as_double(mean) * momentum + batch_mean * (1 - momentum)).astype(mean.dtype),
        (as_double(variance) * momentum + batch_variance * (1 - momentum)).astype(variance.dtype),
    )


@operator("BatchNormalization")
def batch_normalization_before_14(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float,
    momentum: float,
    output_count: int,
    is_test: int = 0,
    spatial: int = 1,
) -> tuple[Array, ...]:
    """Only a node with more than one output trains. The parameters' shapes tell what `spatial` does."""
    trains = output_count > 1 and not is_test
    results = batch_normalization(
        x, scale, bias, mean, variance, epsilon=epsilon, momentum=momentum, training_mode=trains
    )
    if not trains:
        return results
    return (*results, *(statistic.astype(x.dtype) for statistic in _batch_statistics(x, mean.shape)))


def _batch_statistics(x: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    mean, variance = _moments(x, [0, *range(1 + len(shape), x.ndim)])
    return mean.reshape(shape), variance.reshape(shape)


def _normalised_by(x: Array, scale: Array, bias: Array, mean: Array, variance: Array, epsilon: float) -> Any:
    standardised = (as_double(x) - _per_channel(mean, x)) / np.sqrt(_per_channel(variance, x) + epsilon)
    return (standardised * _per_channel(scale, x) + _per_channel(bias, x)).astype(x.dtype)


@operator("InstanceNormalization")
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float) -> Any:
    standardised = _standardised(x, range(2, x.ndim), epsilon)
    return (standardised * _per_channel(scale, x) + _per_channel(bias, x)).astype(x.dtype)


@operator("GroupNormalization")
def group_normalization(
    x: Array, scale: Array, bias: Array, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Any:
    """The parameters are per group in operator set 18, and per channel from 21 on."""
    group_size = x.shape[1] // num_groups
    groups = x.reshape(len(x), num_groups, group_size * math.prod(x.shape[2:]))
    standardised = _standardised(groups, [2], epsilon).reshape(x.shape)
    if scale.size == num_groups:
        scale, bias = scale.repeat(group_size), bias.repeat(group_size)
    return (standardised * _per_channel(scale, x) + _per_channel(bias, x)).astype(x.dtype)


@operator("LayerNormalization")
def layer_normalization(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Array, Array, Array]:
    mean, variance = _moments(x, range(positive_axis(axis, x.ndim), x.ndim))
    inverse_deviation = 1 / np.sqrt(variance + epsilon)
    result = (as_double(x) - mean) * inverse_deviation * np.broadcast_to(as_double(scale), x.shape)
    if bias is not None:
        result += as_double(bias)
    stash = dtype_of(stash_type)
    return result.astype(x.dtype), mean.astype(stash), inverse_deviation.astype(stash)


@operator("RMSNormalization")
def rms_normalization(x: Array, scale: Array, *, axis: int, epsilon: float, stash_type: int) -> Any:
    mean_square = _mean(np.square(as_double(x)), range(positive_axis(axis, x.ndim), x.ndim))
    return (as_double(x) / np.sqrt(mean_square + epsilon) * as_double(scale)).astype(scale.dtype)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(x: Array, *, axes: Sequence[int], epsilon: float = 1e-9) -> Any:
    """Unlike the other operators, this one adds epsilon to the deviation, and not to the variance."""
    mean, variance = _moments(x, axes or range(x.ndim))
    return ((as_double(x) - mean) / (np.sqrt(variance) + epsilon)).astype(x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Array, *, axis: int, p: int) -> Array:
    """A vector of zeros stays zero."""
    norm = (np.abs(as_double(x)) ** p).sum(axis, keepdims=True) ** (1 / p)
    return np.where(norm == 0, 0, as_double(x) / norm).astype(x.dtype)


@operator("Normalizer", domain="ai.onnx.ml")
def normalizer(x: Array, *, norm: str) -> Array:
    """MAX divides by the largest value of a row, and not by the largest magnitude."""
    values = as_double(x)
    if norm == "MAX":
        divisor = values.max(-1, keepdims=True, initial=-np.inf)
    else:
        divisor = np.linalg.norm(values, {"L1": 1, "L2": 2}[norm], -1, keepdims=True)
    return np.where(divisor == 0, values, values / divisor).astype(np.float32)


@operator("LRN")
def local_response_normalization(x: Array, *, alpha: float, beta: float, bias: float, size: int) -> Any:
    padding = [(0, 0)] * x.ndim
    padding[1] = ((size - 1) // 2, size // 2)
    squares = np.pad(np.square(as_double(x)), padding)
    square_sum = sum(squares[:, offset : offset + x.shape[1]] for offset in range(size))
    return (as_double(x) / (bias + alpha / size * square_sum) ** beta).astype(x.dtype)
