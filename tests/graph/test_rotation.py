"""Rotated weights. NumPy on the plain weights gives the expected values."""

import numpy as np
import onnx
import pytest

import support
import ultra_infer as ui
from ultra_infer.graph import GraphBuilder, nodes_of, row_projection
from ultra_infer.graph.quantising import Matrix
from ultra_infer.graph.rotating_builder import RotatingBuilder, WaitingProjection
from ultra_infer.graph.rotation import FullRotation, GroupRotation
from ultra_infer.graph.row_quantisation import RowMatrix, RowTable

WIDTH = 96


def unrounded(g, values):
    return Matrix(g, values, "fp32")


class Transformer:
    """Writes layers into a graph, and computes them in NumPy. A value is a tensor's name with its array."""

    def __init__(self, x, store=unrounded):
        self.g = RotatingBuilder(opset=23)
        self.random = np.random.default_rng(0)
        self.store = store
        self.x = (self.g.input("x", np.float32, ["batch", "tokens", WIDTH][-x.ndim :]), x)

    def project(self, x, outputs):
        inputs = x[1].shape[-1]
        matrix = self.random.standard_normal((outputs, inputs), np.float32) / np.float32(inputs**0.5)
        projection = WaitingProjection("layer", matrix.shape, lambda: matrix, self.store, FullRotation)
        return self.g.project(x[0], projection), x[1] @ matrix.T

    def norm(self, x, largest=1.5):
        weight = self.random.uniform(0.5, 1.5, WIDTH).astype(np.float32)
        weight[3] = largest
        normalised = x[1] / np.sqrt(np.mean(x[1] ** 2, -1, keepdims=True) + 1e-5)
        return self.g.op("RMSNormalization", x[0], self.g.weight("norm", weight)), normalised * weight

    def op(self, name, first, second):
        if not isinstance(second, tuple):
            second = (self.g.constant(second), second)
        return self.g.op(name, first[0], second[0]), {"Add": np.add, "Mul": np.multiply}[name](first[1], second[1])

    def mlp(self, x, hidden=128):
        return self.project(self.op("Mul", self.project(x, hidden), self.project(x, hidden)), WIDTH)

    def finish(self, value):
        self.g.output(value[0], "y", np.float32, ["batch", "tokens", WIDTH][-value[1].ndim :])
        self.g.finish()
        onnx.checker.check_model(self.g.model(), full_check=True)
        return self.g.model()


def vector():
    return np.linspace(-1, 2, WIDTH, dtype=np.float32)


BLOCKS = {
    "plain": lambda t, x: t.op("Add", x, t.mlp(t.norm(x))),
    "update first": lambda t, x: t.op("Add", t.mlp(t.norm(x)), x),
    "bias and factor": lambda t, x: t.op("Add", x, t.op("Mul", t.op("Add", t.mlp(t.norm(x)), vector()), np.float32(2))),
    "a factor for each feature": lambda t, x: t.op("Add", x, t.op("Mul", t.mlp(t.norm(x)), vector())),
    "one bias for all": lambda t, x: t.op("Add", x, t.op("Add", t.mlp(t.norm(x)), np.float32(0.5))),
    "norm after the layer": lambda t, x: t.op("Add", x, t.norm(t.mlp(t.norm(x)))),
    "uneven norm": lambda t, x: t.op("Add", x, t.mlp(t.norm(x, largest=40))),
    "stream read without a norm": lambda t, x: t.op("Add", x, t.mlp(t.op("Mul", t.norm(x), t.project(x, WIDTH)))),
    "norm read twice": lambda t, x: t.op("Add", t.op("Add", x, t.mlp(normalised := t.norm(x))), normalised),
    "parallel layers": lambda t, x: t.op("Add", t.op("Add", x, t.mlp(t.norm(x))), t.mlp(t.norm(x))),
    "update that is broadcast": lambda t, x: t.op("Add", x, t.project(t.norm(x), 1)),
}


@pytest.mark.parametrize("shape", [(2, 5, WIDTH), (3, WIDTH)])
@pytest.mark.parametrize("block", BLOCKS)
def test_rotating_changes_no_result_whatever_a_block_does_with_the_stream(block, shape, engine, tmp_path):
    x = np.random.default_rng(1).standard_normal(shape, np.float32)
    transformer = Transformer(x)
    value = transformer.x
    for name in ("plain", block, "plain"):
        value = BLOCKS[name](transformer, value)
    with support.runtime(support.save(transformer.finish(value), tmp_path / "m.onnx"), engine) as runtime:
        np.testing.assert_allclose(runtime.infer({"x": x})[0], value[1], rtol=0, atol=1e-4 * np.abs(value[1]).max())


@pytest.mark.parametrize(("block", "folded"), [("plain", 2), ("bias and factor", 2), ("uneven norm", 0)])
def test_a_norm_folds_into_its_projections_unless_its_weight_is_uneven(block, folded):
    transformer = Transformer(np.ones((1, 1, WIDTH), np.float32), RowMatrix)
    graph = ui.Graph(transformer.finish(BLOCKS[block](transformer, transformer.x)))
    projections = [projection for node in nodes_of(graph) if (projection := row_projection(node))]
    assert len(projections) == 3
    assert sum(projection.has_standard_input for projection in projections) == folded


def test_a_width_that_cannot_be_rotated_keeps_its_blocks():
    transformer = Transformer(np.ones((1, 1, WIDTH), np.float32), RowMatrix)
    graph = ui.Graph(transformer.finish(transformer.mlp(transformer.x, hidden=100)))
    assert [bool(row_projection(node)) for node in nodes_of(graph) if node.name.startswith("layer.MatMul")] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("rotation", [GroupRotation, FullRotation])
@pytest.mark.parametrize("width", [16, 96, 576, 960])
def test_a_rotation_keeps_lengths_and_angles_and_spreads_an_outlier(rotation, width):
    matrix = rotation(width).rotate(np.eye(width, dtype=np.float32)).astype(np.float64)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(width), atol=1e-6)
    spread_over = width if rotation is FullRotation else np.gcd(width, 64)
    assert np.abs(matrix).max() <= np.sqrt(2 / spread_over) + 1e-6


def test_integer_products_round_each_token_by_itself_and_survive_outliers_and_zeros(tmp_path):
    x = np.random.default_rng(1).standard_normal((1, 6, WIDTH), np.float32)
    x[0, 0, 7] = 5000
    x[0, 1] = 0
    transformer = Transformer(x, RowMatrix)
    value = BLOCKS["plain"](transformer, transformer.x)
    path = support.save(transformer.finish(value), tmp_path / "m.onnx")
    with support.runtime(path, "ort", precision="int8") as runtime:
        (together,) = runtime.infer({"x": x})
        alone = np.concatenate([runtime.infer({"x": x[:, [token]]})[0] for token in range(6)], axis=1)
    np.testing.assert_allclose(together, value[1], rtol=0, atol=0.1)
    np.testing.assert_allclose(together, alone, rtol=1e-6, atol=1e-3)
    assert not together[0, 1].any()


@pytest.mark.parametrize("store", [RowMatrix, RowTable])
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-4), ("int8", 0.05)])
@pytest.mark.parametrize("backend", ["ort", "openvino"])
def test_weights_by_row_give_their_product_whichever_way_they_are_stored(
    tmp_path, store, precision, tolerance, backend
):
    random = np.random.default_rng(2)
    levels = random.integers(-126, 127, (40, WIDTH))
    levels[:, 0] = 127  # So that rounding changes no weight.
    matrix = np.float32(levels * random.uniform(0.5, 1, (40, 1)) / 1000)
    x = random.standard_normal((2, 5, WIDTH), np.float32)
    g = GraphBuilder(opset=23)
    product = store(g, matrix).project(g.input("x", np.float32, ["batch", "tokens", WIDTH]))
    g.output(product, "y", np.float32, ["batch", "tokens", 40])

    graph = ui.Graph(g.model())
    (projection,) = [found for node in nodes_of(graph) if (found := row_projection(node))]
    assert projection.shape == matrix.shape
    with support.runtime(support.save(g.model(), tmp_path / "m.onnx"), backend, precision=precision) as runtime:
        np.testing.assert_allclose(runtime.infer({"x": x})[0], x @ matrix.T, rtol=0, atol=tolerance)
