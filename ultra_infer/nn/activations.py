"""Activation functions under the names that transformers gives them, written in operators that every engine has."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from ultra_infer.graph import GraphBuilder
from ultra_infer.nn.name_scope import NameScope

Activation: TypeAlias = Literal["relu", "gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "silu", "swish"]
"""The type of a config key such as `hidden_act`."""

_AddNode: TypeAlias = Callable[..., str]


def activate(scope: NameScope | GraphBuilder, activation: Activation, x: str) -> str:
    """Apply an activation function to `x`."""
    return _FUNCTIONS[activation](scope.op, x)


def _relu(op: _AddNode, x: str) -> str:
    return op("Relu", x)


def _gelu(op: _AddNode, x: str) -> str:
    erf = op("Erf", op("Div", x, math.sqrt(2)))
    return op("Mul", op("Mul", x, op("Add", erf, 1.0)), 0.5)


def _gelu_tanh(op: _AddNode, x: str) -> str:
    """Approximate GELU with tanh, as Hendrycks and Gimpel (2016) do."""
    cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
    tanh = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
    return op("Mul", op("Mul", x, 0.5), op("Add", tanh, 1.0))


def _quick_gelu(op: _AddNode, x: str) -> str:
    """Approximate GELU with a sigmoid, as the same paper does."""
    return op("Mul", x, op("Sigmoid", op("Mul", x, 1.702)))


def _silu(op: _AddNode, x: str) -> str:
    return op("Mul", x, op("Sigmoid", x))


_FUNCTIONS: dict[Activation, Callable[[_AddNode, str], str]] = {
    "relu": _relu,
    "gelu": _gelu,
    "gelu_new": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "quick_gelu": _quick_gelu,
    "silu": _silu,
    "swish": _silu,
}
