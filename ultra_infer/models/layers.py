"""Layers that several architectures share. `name` is the layer's prefix in the checkpoint."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from ultra_infer.graph import GraphBuilder
from ultra_infer.models.checkpoint import Weights

Activation: TypeAlias = Literal["relu", "gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "silu", "swish"]


def linear(g: GraphBuilder, weights: Weights, name: str, x: str, size_in: int, size_out: int, bias: bool = True) -> str:
    with g.scope(name):
        x = g.op("MatMul", x, g.weight("weight", weights.get(f"{name}.weight", size_out, size_in).T))
        return g.op("Add", x, g.weight("bias", weights.get(f"{name}.bias", size_out))) if bias else x


def layer_norm(g: GraphBuilder, weights: Weights, name: str, x: str, size: int, epsilon: float) -> str:
    with g.scope(name):
        scale, bias = (g.weight(part, weights.get(f"{name}.{part}", size)) for part in ("weight", "bias"))
        return g.op("LayerNormalization", x, scale, bias, axis=-1, epsilon=epsilon)


def convolve(
    g: GraphBuilder, weights: Weights, prefix: str, names: tuple[str, str], x: str, *sizes: int, then: Activation | None
) -> str:
    """With its batch normalisation folded in. `sizes` are the channels in and out, the kernel and the stride."""
    (size_in, size_out, kernel, stride), (name, norm) = sizes, (prefix + name for name in names)
    filters = weights.get(f"{name}.weight", size_out, size_in, kernel, kernel)
    gain, shift, mean, variance = (
        weights.get(f"{norm}.{part}", size_out).astype(np.float64)
        for part in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gain / np.sqrt(variance + 1e-5)
    with g.scope(name.removesuffix(".convolution")):
        weight = g.weight("weight", (filters * scale[:, None, None, None]).astype(np.float32))
        bias = g.weight("bias", (shift - mean * scale).astype(np.float32))
        x = g.op("Conv", x, weight, bias, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[kernel // 2] * 4)
        return activate(g, then, x) if then else x


def self_attention(g: GraphBuilder, parts: Sequence[str], tokens: int, size: int, heads: int) -> str:
    """`parts` are the query, the key and the value, each [batch, tokens, size]. With 0, any number of tokens."""
    query, key, value = (
        g.op("Transpose", g.op("Reshape", part, [0, tokens, heads, size // heads]), perm=order)
        for part, order in zip(parts, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    scores = g.op("Mul", g.op("MatMul", query, key), 1 / math.sqrt(size // heads))
    mixed = g.op("MatMul", g.op("Softmax", scores, axis=-1), value)
    return g.op("Reshape", g.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, tokens, size])


def activate(g: GraphBuilder, kind: Activation, x: str) -> str:
    return _ACTIVATIONS[kind](g, x)


def _gelu(g: GraphBuilder, x: str) -> str:
    erf = g.op("Erf", g.op("Div", x, math.sqrt(2)))
    return g.op("Mul", g.op("Mul", x, g.op("Add", erf, 1.0)), 0.5)


def _gelu_tanh(g: GraphBuilder, x: str) -> str:
    cubic = g.op("Add", x, g.op("Mul", g.op("Pow", x, 3.0), 0.044715))
    tanh = g.op("Tanh", g.op("Mul", cubic, math.sqrt(2 / math.pi)))
    return g.op("Mul", g.op("Mul", x, 0.5), g.op("Add", tanh, 1.0))


def _silu(g: GraphBuilder, x: str) -> str:
    return g.op("Mul", x, g.op("Sigmoid", x))


_ACTIVATIONS: dict[Activation, Callable[[GraphBuilder, str], str]] = {
    "relu": lambda g, x: g.op("Relu", x),
    "gelu": _gelu,
    "gelu_new": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "quick_gelu": lambda g, x: g.op("Mul", x, g.op("Sigmoid", g.op("Mul", x, 1.702))),
    "silu": _silu,
    "swish": _silu,
}
