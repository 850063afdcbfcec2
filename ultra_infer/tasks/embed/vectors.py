"""From the states of a text's tokens to its vector: pooling, and the layers that follow it."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np
import safetensors.numpy

from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.ir.tensor import Array
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.sentence_transformers import SavedModule, modules_after_pooling

Pooling: TypeAlias = Literal["mean", "cls", "max", "last", "weighted_mean", "mean_sqrt_length"]
VectorLayer: TypeAlias = Callable[[Array], Array]

_MIN_NORM = np.float32(1e-12)
_LAYER_NORM_EPSILON = 1e-5

_POOLINGS: dict[Pooling, Callable[[Array, Array], Array]] = {
    "mean": lambda states, places: states.mean(0),
    "cls": lambda states, places: states[0],
    "max": lambda states, places: states.max(0),
    "last": lambda states, places: states[-1],
    "weighted_mean": lambda states, places: places @ states / places.sum(),
    "mean_sqrt_length": lambda states, places: states.sum(0) / math.sqrt(len(states)),
}
"""The ways to make one vector from states of [tokens, width], given each token's place in the text from 1 on."""

_ACTIVATIONS: dict[str, VectorLayer] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.array([math.erf(value / math.sqrt(2)) for value in x], np.float32)) / 2,
}
"""The activations of a Dense module, by their names in PyTorch."""


def pool(states: Array, poolings: Sequence[Pooling], first: int) -> Array:
    """Return the poolings of the tokens from the index `first` on, joined into one new vector."""
    first = min(first, len(states) - 1)
    places = np.arange(first + 1, len(states) + 1, dtype=np.float32)
    return np.concatenate([_POOLINGS[pooling](states[first:], places) for pooling in poolings])


def normalize(vector: Array) -> Array:
    """Return the vector, scaled to a length of 1."""
    normalized: Array = vector / max(np.linalg.norm(vector), _MIN_NORM)
    return normalized


def read_layers(folder: ModelFolder) -> list[VectorLayer]:
    """Return a function for each module that follows the model's pooling."""
    readers = {"Dense": _read_dense, "LayerNorm": _read_layer_norm}
    layers: list[VectorLayer] = []
    for module in modules_after_pooling(folder):
        try:
            layers.append(normalize if module.kind == "Normalize" else readers[module.kind](folder, module))
        except (KeyError, safetensors.SafetensorError) as error:
            raise ModelError(f"{module.weights_file} of {folder.name} is damaged or incomplete: {error}") from error
    return layers


def _read_dense(folder: ModelFolder, module: SavedModule) -> VectorLayer:
    activation_class = module.config.get("activation_function", "Tanh")
    activation = _ACTIVATIONS.get(activation_class.rpartition(".")[2])
    if activation is None:
        raise UnsupportedError(
            f"{folder.name} has the activation_function {activation_class}, which is not implemented"
        )
    weights = _read_weights(folder, module)
    matrix = weights["linear.weight"]
    bias = weights.get("linear.bias", np.float32(0))
    residual_matrix = weights.get("residual.weight")

    def dense(vector: Array) -> Array:
        _check_width(vector, matrix.shape[1], module)
        output = activation(matrix @ vector + bias)
        if module.config.get("use_residual"):
            output = output + (vector if residual_matrix is None else residual_matrix @ vector)
        return output

    return dense


def _read_layer_norm(folder: ModelFolder, module: SavedModule) -> VectorLayer:
    weights = _read_weights(folder, module)
    gain, bias = weights["norm.weight"], weights["norm.bias"]

    def layer_norm(vector: Array) -> Array:
        _check_width(vector, len(gain), module)
        return np.asarray((vector - vector.mean()) / np.sqrt(vector.var() + _LAYER_NORM_EPSILON) * gain + bias)

    return layer_norm


def _read_weights(folder: ModelFolder, module: SavedModule) -> dict[str, Array]:
    if module.weights_file not in folder:
        raise UnsupportedError(
            f"the {module.kind} module of {folder.name} has no {module.weights_file}. Other formats are not read."
        )
    stored = safetensors.numpy.load_file(folder.path(module.weights_file))
    return {name: array.astype(np.float32) for name, array in stored.items()}


def _check_width(vector: Array, width: int, module: SavedModule) -> None:
    if len(vector) != width:
        raise ModelError(f"the module {module.subfolder} takes {width} dimensions, and `pooling` gives {len(vector)}")
