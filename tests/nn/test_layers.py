"""The layers by themselves, against NumPy. The families that use them are held to transformers."""

import math
import typing

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import support
import ultra_infer as ui
from ultra_infer import nn
from ultra_infer.nn.weights import open_weights
from ultra_infer.sources.folder import ModelFolder

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 3, 32), np.float32)


def random_weights(**shapes):
    return {name.replace("_", "."): RANDOM.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.fixture
def write(tmp_path):
    """Writes the graph of `layer(root, x)` from a checkpoint with these weights, and returns its path."""

    def write(layer, weights, precision=None, ignore=()):
        save_file(weights, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text("{}")
        folder = ModelFolder(tmp_path)
        with open_weights(folder) as opened:
            checkpoint = nn.Checkpoint(folder, opened, tmp_path, precision, {})
            checkpoint.ignore(*ignore)
            with checkpoint.graph(opset=nn.DECODER_OPSET) as root:
                x = root.graph.input("x", np.float32, X.shape)
                root.graph.output(layer(root, x), "y", np.float32, ["batch", "tokens", "size"])
        return tmp_path / "model.onnx"

    return write


def run(path):
    return support.infer(path, "reference", {"x": X})[0]


def stored_types(path):
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    return {tensor.name: onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in tensors}


@pytest.mark.parametrize("name", typing.get_args(nn.Activation))
def test_each_activation_is_its_function(write, name):
    gelu = X * (1 + np.vectorize(math.erf)(X / math.sqrt(2))) / 2
    expected, tolerance = {
        "relu": (np.maximum(X, 0), 0),
        "gelu": (gelu, 1e-6),
        "gelu_new": (gelu, 1e-3),
        "gelu_pytorch_tanh": (gelu, 1e-3),
        "quick_gelu": (X / (1 + np.exp(-1.702 * X)), 1e-6),
        "silu": (X / (1 + np.exp(-X)), 1e-6),
        "swish": (X / (1 + np.exp(-X)), 1e-6),
    }[name]
    np.testing.assert_allclose(run(write(lambda root, x: nn.activate(root, name, x), {})), expected, atol=tolerance)


def test_nodes_and_weights_are_named_after_their_scope(write):
    def layer(root, x):
        return nn.Linear((root / "blocks" / 0).with_weights_of("dense"), 32, 4)(x)

    path = write(layer, random_weights(blocks_0_dense_weight=(4, 32), blocks_0_dense_bias=(4,)))
    assert [node.name for node in onnx.load(path).graph.node] == ["blocks.0.MatMul", "blocks.0.Add"]
    assert list(stored_types(path)) == ["blocks.0.weight", "blocks.0.bias"]


def test_a_fused_projection_returns_its_parts_in_order(write):
    def layer(root, x):
        _, second = nn.FusedProjection(root, 32, {"a": 4, "b": 6}, bias=True)(x)
        return second

    weights = random_weights(a_weight=(4, 32), a_bias=(4,), b_weight=(6, 32), b_bias=(6,))
    np.testing.assert_allclose(run(write(layer, weights)), X @ weights["b.weight"].T + weights["b.bias"], atol=1e-5)


@pytest.mark.parametrize(
    ("precision", "projection", "embedding"),
    [
        (None, "FLOAT", "FLOAT"),
        ("bf16", "FLOAT", "FLOAT"),
        ("fp16", "FLOAT16", "FLOAT16"),
        ("int8", "UINT8", "UINT8"),
        ("int4", "UINT4", "UINT8"),
    ],
)
def test_projections_and_embeddings_are_stored_in_the_precision(write, precision, projection, embedding):
    def layer(root, x):
        scope = root.keeping_int8(["kept"])
        x = nn.Projection(scope / "kept", 32, 32)(nn.Projection(scope / "plain", 32, 32)(x))
        return nn.Embedding(scope / "head", 8, 32).as_linear(x)

    weights = random_weights(plain_weight=(32, 32), kept_weight=(32, 32), head_weight=(8, 32))
    types = stored_types(write(layer, weights, precision))
    assert (types["plain.weight"], types["kept.weight"], types["head.weight"]) == (projection, "UINT8", embedding)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({}, "lacks the weight 'norm.weight'"),
        ({"norm_weight": (31,)}, r"is float32\[31\], and its config.json calls for floats of shape \[32\]"),
        ({"norm_weight": (32,), "norm_bias": (32,)}, "1 weights that its config.json does not call for"),
    ],
)
def test_weights_that_do_not_fit_the_layers_are_refused(write, shapes, message):
    with pytest.raises(ui.ModelError, match=message):
        write(lambda root, x: nn.RMSNorm(root / "norm", 32, 1e-6)(x), random_weights(**shapes))


def test_an_ignored_weight_may_stay_unread(write):
    weights = random_weights(norm_weight=(32,), pooler_weight=(2,))
    path = write(lambda root, x: nn.RMSNorm(root / "norm", 32, 1e-6)(x), weights, ignore=["pooler."])
    expected = X / np.sqrt(np.mean(X**2, axis=-1, keepdims=True) + 1e-6) * weights["norm.weight"]
    np.testing.assert_allclose(run(path), expected, atol=1e-5)


def test_rotary_settings_are_gathered_from_the_keys_of_transformers_4():
    old = {"vocab_size": 5, "rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    rope = {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}
    assert nn.RopeParameters.gather(old) == {"vocab_size": 5, "rope_parameters": rope}
