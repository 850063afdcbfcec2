"""ONNX's inference of types and shapes, run on a copy of the model that has no large weights."""

import contextlib

import onnx

from ultra_infer.ir.weights import INLINE_BYTES, is_external, stored_size


def infer_types(model: onnx.ModelProto) -> onnx.GraphProto:
    """Return a copy of the main graph in which `value_info` has the types and shapes that could be inferred.

    If inference fails, the copy has only those that the model declares. Its large tensors have no values.
    """
    # Inference serialises the model and parses the result, so it would copy the weights twice.
    model = _without_large_weights(model)
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    return model.graph


def _without_large_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model with the same nodes, in which each large tensor has only its type and shape."""
    graph = model.graph
    stripped = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    stripped.graph.MergeFrom(onnx.GraphProto(input=graph.input, output=graph.output, value_info=graph.value_info))
    stripped.graph.initializer.extend(_placeholder_if_large(tensor) for tensor in graph.initializer)
    for node in graph.node:
        if _is_tensor_constant(node):
            value = _placeholder_if_large(node.attribute[0].t)
            stripped.graph.node.append(onnx.helper.make_node("Constant", [], node.output, value=value))
        else:
            stripped.graph.node.append(node)
    return stripped


def _is_tensor_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and len(node.attribute) > 0 and node.attribute[0].name == "value"


def _placeholder_if_large(tensor: onnx.TensorProto) -> onnx.TensorProto:
    """Return a small tensor as it is, since inference may need its values, as for the shape input of a Reshape.

    Any other is replaced by a tensor that is marked as external, so that inference does not look for its values.
    """
    if not is_external(tensor) and stored_size(tensor) < INLINE_BYTES:
        return tensor
    return onnx.TensorProto(
        name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, data_location=onnx.TensorProto.EXTERNAL
    )
