"""Layers whose weights are stored as float32: linear layers, norms and convolutions."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from ultra_infer.nn.activations import Activation, activate
from ultra_infer.nn.name_scope import NameScope
from ultra_infer.nn.projections import Projection

_BATCH_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Linear:
    """A fully connected layer on the last axis. The backend chooses the precision that it runs in.

    Only in a graph with rotated weights, and a scope `for_many_tokens`, is it stored in int8.
    """

    scope: NameScope
    in_features: int
    out_features: int
    _: KW_ONLY
    bias: bool = True

    def __call__(self, x: str) -> str:
        scope = self.scope
        if scope.scales_by_channel and scope.rotates_weights:
            return Projection(scope, self.in_features, self.out_features, bias=self.bias)(x)
        matrix = scope.read("weight", self.out_features, self.in_features)
        x = scope.op("MatMul", x, scope.weight("weight", matrix.T))
        if self.bias:
            x = scope.op("Add", x, _copy_weight(scope, "bias", self.out_features))
        return x


@dataclass(frozen=True)
class MLP:
    """Two linear layers named `fc1` and `fc2`, with an activation between them."""

    scope: NameScope
    size: int
    intermediate_size: int
    activation: Activation

    def __call__(self, x: str) -> str:
        fc1 = Linear(self.scope / "fc1", self.size, self.intermediate_size)
        fc2 = Linear(self.scope / "fc2", self.intermediate_size, self.size)
        return fc2(activate(self.scope.graph, self.activation, fc1(x)))


@dataclass(frozen=True)
class LayerNorm:
    """Layer normalisation over the last axis, with a weight and a bias."""

    scope: NameScope
    size: int
    epsilon: float

    def __call__(self, x: str) -> str:
        has_tensorflow_names = self.scope.has("gamma")
        weight = _copy_weight(self.scope, "gamma" if has_tensorflow_names else "weight", self.size)
        bias = _copy_weight(self.scope, "beta" if has_tensorflow_names else "bias", self.size)
        return self.scope.op("LayerNormalization", x, weight, bias, axis=-1, epsilon=self.epsilon)


@dataclass(frozen=True)
class RMSNorm:
    """Root mean square normalisation over the last axis, with a weight. The graph's opset must be 23 or more.

    `weight_offset` is added to the weight that the checkpoint has.
    """

    scope: NameScope
    size: int
    epsilon: float
    _: KW_ONLY
    weight_offset: float = 0.0

    def __call__(self, x: str) -> str:
        weight = self.scope.weight("weight", self.scope.read("weight", self.size) + np.float32(self.weight_offset))
        return self.scope.op("RMSNormalization", x, weight, epsilon=self.epsilon)


@dataclass
class HeadNorm:
    """A norm of each attention head by itself, on [batch, tokens, heads * head size]. All heads share its weight."""

    norm: RMSNorm
    heads: int

    def __call__(self, x: str) -> str:
        graph = self.norm.scope.graph
        head_size = self.norm.size
        by_head = graph.op("Reshape", x, [0, 0, self.heads, head_size])
        return graph.op("Reshape", self.norm(by_head), [0, 0, self.heads * head_size])


@dataclass(frozen=True)
class Conv2d:
    """A convolution with a bias. `kernel` and `stride` are (height, width), and `padding` is that of each side."""

    scope: NameScope
    in_channels: int
    out_channels: int
    kernel: tuple[int, int]
    _: KW_ONLY
    stride: tuple[int, int] | None = None
    padding: int = 0
    groups: int = 1

    def __call__(self, x: str) -> str:
        filters = _copy_weight(self.scope, "weight", self.out_channels, self.in_channels // self.groups, *self.kernel)
        bias = _copy_weight(self.scope, "bias", self.out_channels)
        pads = [self.padding] * 4 if self.padding else None
        group = self.groups if self.groups > 1 else None
        return self.scope.op(
            "Conv", x, filters, bias, kernel_shape=self.kernel, strides=self.stride, pads=pads, group=group
        )


@dataclass(frozen=True)
class ConvBatchNorm:
    """A square convolution, a batch normalisation that is folded into its weights, and an optional activation.

    The input is padded by half the kernel, so only the stride changes its size.
    """

    scope: NameScope
    norm_scope: NameScope
    in_channels: int
    out_channels: int
    _: KW_ONLY
    kernel: int
    stride: int = 1
    groups: int = 1
    activation: Activation | None = None

    def __call__(self, x: str) -> str:
        scope = self.scope
        filters = scope.read("weight", self.out_channels, self.in_channels // self.groups, self.kernel, self.kernel)
        norm = {
            name: self.norm_scope.read(name, self.out_channels).astype(np.float64)
            for name in ("weight", "bias", "running_mean", "running_var")
        }
        scale = norm["weight"] / np.sqrt(norm["running_var"] + _BATCH_NORM_EPSILON)
        folded_filters = filters * scale[:, None, None, None]
        folded_bias = norm["bias"] - norm["running_mean"] * scale
        x = scope.op(
            "Conv",
            x,
            scope.weight("weight", folded_filters.astype(np.float32)),
            scope.weight("bias", folded_bias.astype(np.float32)),
            kernel_shape=[self.kernel] * 2,
            strides=[self.stride] * 2,
            pads=[self.kernel // 2] * 4,
            group=self.groups if self.groups > 1 else None,
        )
        return activate(scope, self.activation, x) if self.activation else x


def _copy_weight(scope: NameScope, name: str, *shape: int) -> str:
    """Copy a weight from the checkpoint into the graph as it is, and return its tensor."""
    return scope.weight(name, scope.read(name, *shape))


def cells_of(scope: NameScope, feature_map: str, channels: int) -> str:
    """Turn a feature map of [batch, channels, height, width] into a sequence of [batch, cells, channels]."""
    return scope.op("Transpose", scope.op("Reshape", feature_map, [0, channels, -1]), perm=[0, 2, 1])


def feature_map_of(scope: NameScope, cells: str, channels: int, size: str) -> str:
    """Undo `cells_of`. `size` is a tensor of the map's height and width."""
    by_channel = scope.op("Transpose", cells, perm=[0, 2, 1])
    return scope.op("Reshape", by_channel, scope.op("Concat", [0, channels], size, axis=0))
