"""This module corrects convolutions' biases for the rounding of their weights, as Nagel et al. (2019) do.

A convolution's inputs are mostly positive, so its weights' rounding errors shift each output channel by an amount
that hardly depends on the picture. Taking that shift off the bias costs nothing when the model runs.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from ultra_infer_ort import engine

_WEIGHT, _BIAS = 1, 2


def correct_biases(
    model: onnx.ModelProto, samples: Sequence[Mapping[str, NDArray[Any]]], spared: Collection[str], largest_level: int
) -> None:
    """Change the model's biases for weights that will be rounded by channel, to levels of up to `largest_level`.

    The nodes that make the tensors named in `spared` will not be rounded.
    """
    stored = {tensor.name: tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT}
    reader_counts = Counter(name for node in model.graph.node for name in node.input)

    def has_own_bias(node: onnx.NodeProto) -> bool:
        return len(node.input) > _BIAS and node.input[_BIAS] in stored and reader_counts[node.input[_BIAS]] == 1

    convolutions = [
        node
        for node in model.graph.node
        if node.op_type == "Conv"
        and node.output[0] not in spared
        and node.input[_WEIGHT] in stored
        and has_own_bias(node)
    ]
    if not convolutions:
        return

    means = _channel_means(model, {node.input[0] for node in convolutions}, samples)
    for node in convolutions:
        filters = onnx.numpy_helper.to_array(stored[node.input[_WEIGHT]])
        bias = stored[node.input[_BIAS]]
        corrected = onnx.numpy_helper.to_array(bias) - _shift(filters, means[node.input[0]], largest_level)
        bias.CopyFrom(onnx.numpy_helper.from_array(corrected.astype(np.float32), bias.name))


def _shift(filters: NDArray[Any], input_means: NDArray[Any], largest_level: int) -> NDArray[Any]:
    """Return how much rounding the filters adds to each output channel, on average."""
    outputs, inputs_in_a_group = filters.shape[:2]
    by_tap = filters.reshape(outputs, inputs_in_a_group, -1)
    largest = np.abs(by_tap).max(axis=(1, 2), keepdims=True)
    steps = np.where(largest > 0, largest / largest_level, 1)
    errors = (np.rint(by_tap / steps) * steps - by_tap).sum(axis=2)

    means_by_group = input_means.reshape(-1, inputs_in_a_group)
    means_by_output = np.repeat(means_by_group, outputs // len(means_by_group), axis=0)
    return np.asarray((errors * means_by_output).sum(axis=1))


def _channel_means(
    model: onnx.ModelProto, names: Collection[str], samples: Sequence[Mapping[str, NDArray[Any]]]
) -> dict[str, NDArray[Any]]:
    """Return the mean of each channel of these tensors, over all samples."""
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    probed.graph.ClearField("output")
    for name in names:
        pooled = f"{name}/mean_for_bias_correction"
        probed.graph.node.append(onnx.helper.make_node("GlobalAveragePool", [name], [pooled]))
        probed.graph.output.add(name=pooled)

    ort = engine.module()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = engine.LOG_ONLY_FATAL_ERRORS
    session = ort.InferenceSession(probed.SerializeToString(), options, ["CPUExecutionProvider"])
    outputs_by_sample = [session.run(None, dict(sample)) for sample in samples]
    return {
        name: np.concatenate(pooled).mean(axis=0).ravel()
        for name, pooled in zip(names, zip(*outputs_by_sample, strict=True), strict=True)
    }
