"""The operators that a model keeps from its training: dropout and losses."""

from typing import Any

import numpy as np

from ultra_infer_reference.operators.activations import log_softmax
from ultra_infer_reference.operators.arrays import Array, as_double
from ultra_infer_reference.operators.registry import operator


@operator("Dropout", since=10)
def dropout(
    x: Array, ratio: Array | float | None = None, training_mode: Array | None = None, *, seed: int | None = None
) -> tuple[Array, Array]:
    if training_mode is None or not training_mode.item():
        return x, np.broadcast_to(True, x.shape)
    share = 0.5 if ratio is None else float(np.asarray(ratio).item())
    if not 0 <= share < 1:
        raise ValueError(f"the ratio is {share}, which is not in [0, 1)")
    generator = np.random.default_rng(None if seed is None else abs(seed))
    is_kept = np.asarray(generator.random(x.shape) >= share)
    return (as_double(x) * is_kept / (1 - share)).astype(x.dtype), is_kept


@operator("Dropout")
def dropout_before_10(x: Array, *, ratio: float, is_test: int = 1) -> tuple[Array, Array]:
    """The mask had the input's type. These versions are always run as for inference."""
    return x, np.ones_like(x)


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood_loss(
    x: Array, targets: Array, weights: Array | None = None, *, reduction: str, ignore_index: int | None = None
) -> Any:
    is_counted = np.full(targets.shape, True) if ignore_index is None else targets != ignore_index
    classes = np.where(is_counted, targets, 0)
    if np.any((classes < 0) | (classes >= x.shape[1])):
        raise IndexError(f"a target is out of range for {x.shape[1]} classes")
    shares = np.where(is_counted, 1.0 if weights is None else as_double(weights)[classes], 0)
    chosen = as_double(np.take_along_axis(x, classes[:, None], 1)[:, 0])
    losses = np.where(is_counted, -chosen * shares, 0)
    if reduction == "none":
        return losses.astype(x.dtype)
    return (losses.sum() / shares.sum() if reduction == "mean" else losses.sum()).astype(x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy_loss(
    scores: Array, targets: Array, weights: Array | None = None, **attributes: Any
) -> tuple[Array, Array]:
    log_probabilities = log_softmax(as_double(scores), axis=1)
    loss = negative_log_likelihood_loss(log_probabilities, targets, weights, **attributes)
    return loss.astype(scores.dtype), log_probabilities.astype(scores.dtype)
