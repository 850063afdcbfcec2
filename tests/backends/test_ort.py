import logging

import numpy as np
import onnx
import pytest

import support
import ultra_infer as ui
from ultra_infer.deploy.description import describe
from ultra_infer.deploy.resolving import resolve
from ultra_infer_ort import engine


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Transpose(x)", (3, -1)),
        ("y = com.microsoft.Gelu(x)", (-1, 3)),
        ("y = ReduceSum<keepdims = 0>(x)", ()),
        ("y = Reshape(x, s)", None),
    ],
)
def test_an_output_without_a_shape_gets_the_one_that_is_inferred(body, shape):
    model = support.model(f"g (float[n, 3] x, int64[m] s) => (float[] y) {{ {body} }}")
    model.opset_import.add(domain="com.microsoft", version=1)
    with support.runtime(model, "ort", verify="off") as runtime:
        assert runtime.outputs == [ui.TensorInfo("y", shape, np.float32)]


def test_the_newest_opset_is_the_last_that_the_engine_reads():
    def open_in(opset):
        model = support.model(support.DOUBLE)
        model.opset_import[0].version = opset
        return engine.module().InferenceSession(model.SerializeToString())

    assert open_in(engine.newest_opset()).get_outputs()[0].name == "y"
    if engine.newest_opset() < onnx.defs.onnx_opset_version():
        with pytest.raises(Exception, match="(?i)opset"):
            open_in(engine.newest_opset() + 1)


@pytest.fixture(scope="module")
def decoder(tiny):
    (graph,) = resolve(describe(tiny, {"precision": "fp32"})).all_graphs().values()
    return graph.graph()


def _without_rotary_embedding(model, attention):
    for node in model.graph.node:
        if node.op_type == "RotaryEmbedding":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output))


@pytest.mark.parametrize(
    "change",
    [
        None,
        lambda model, attention: attention.attribute.append(onnx.helper.make_attribute("scale", 0.5)),
        lambda model, attention: attention.attribute.append(onnx.helper.make_attribute("softcap", 30.0)),
        _without_rotary_embedding,
    ],
    ids=["fused", "scale", "soft cap", "no rotary embedding"],
)
def test_a_decoder_says_so_if_its_attention_is_not_fused(decoder, change, caplog):
    model = decoder.copy_model()
    attention = next(node for node in model.graph.node if node.op_type == "Attention")
    if change:
        change(model, attention)
    with caplog.at_level(logging.WARNING):
        support.runtime(decoder.with_model(model), "ort", verify="off").close()
    if change:
        assert f"each step copies the KV cache: the node {attention.name!r}" in caplog.text
    else:
        assert not caplog.text
