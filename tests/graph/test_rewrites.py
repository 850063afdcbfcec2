import ml_dtypes
import numpy as np
import onnx
import pytest

import support
import ultra_infer as ui
from ultra_infer import graph as tools


def graph_of(text, opset=17):
    return ui.Graph(support.model(text, opset))


def test_an_expanded_function_gives_what_the_operator_does():
    graph = graph_of("g (float[3] x) => (float[3] y) { a = Elu<alpha = 2.0>(x)  y = Elu(a) }", 18)
    expanded, x = tools.replace_nodes(graph, tools.expand), np.float32([-1, 0, 2])
    onnx.checker.check_model(expanded.model)
    assert "Elu" not in {node.op_type for node in expanded.nodes()}
    np.testing.assert_allclose(support.infer(expanded, "ort", {"x": x})[0], [np.expm1(2 * np.expm1(-1)), 0, 2], 1e-6)


def test_a_graph_that_needs_no_rewrite_is_not_copied():
    graph = graph_of(support.DOUBLE)
    assert tools.replace_nodes(graph, lambda node: None) is tools.lower_opset(graph, 17) is graph
    assert tools.convert_floats(graph, "fp32") is graph


def test_an_opset_is_lowered_only_where_the_meaning_stays():
    text = 'g (float[2] x, int64[1] i, float[1] u) => (float[2] y) {{ y = ScatterElements<reduction = "{}">(x, i, u) }}'
    assert tools.lower_opset(graph_of(text.format("add"), 29), 21).opset == 21
    with pytest.raises(ui.UnsupportedError, match="ScatterElements.*needs operator set 29"):
        tools.lower_opset(graph_of(text.format("mean"), 29), 21)


def test_a_model_stamped_with_the_newest_versions_runs(engine):
    model = onnx.helper.make_model(support.model(support.DOUBLE).graph)
    assert support.infer(model, engine, {"x": np.ones((1, 2))})[0].tolist() == [[2, 2]]


def test_half_precision_keeps_the_types_of_inputs_and_outputs():
    half = tools.convert_floats(graph_of(support.DOUBLE), "fp16")
    (y,) = support.infer(half, "reference", {"x": np.float32([[1 + 2**-12, 1]])})
    assert (y.dtype, y.tolist()) == (np.float32, [[2, 2]])


def test_four_bit_values_pack_low_half_first():
    values = np.array([1, -1, 2], ml_dtypes.int4)
    assert tools.pack(values).tolist() == [0xF1, 0x02]
    assert tools.unpack(b"\xf1\x02", ml_dtypes.int4, [3]).tolist() == [1, -1, 2]
