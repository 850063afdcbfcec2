"""Decides from the measured errors which nodes cause an error, and which only inherit one."""

from collections.abc import Mapping, Sequence

from ultra_infer.debug.records import TracedTensor
from ultra_infer.debug.results import Divergence, Layer

_JUMP_FACTOR = 10
"""A node whose error is more than this many times that of its inputs has made most of that error."""


def judge_layers(
    tensors: Sequence[TracedTensor], errors: Mapping[str, float], own_errors: Mapping[str, float], tolerance: float
) -> list[Layer]:
    """Return a verdict on each tensor.

    `errors` has each tensor's error in a run of the whole model. `own_errors` has its error when its node was given
    correct inputs, for those nodes that could be run that way.
    """
    layers = []
    for tensor in tensors:
        error = errors[tensor.name]
        own_error = own_errors.get(tensor.name)
        input_error = max((errors.get(name, 0.0) for name in tensor.inputs), default=0.0)
        if _causes_error(error, own_error, input_error, tolerance):
            verdict = "causes"
        elif error > tolerance:
            verdict = "inherits"
        else:
            verdict = "agrees"
        layers.append(Layer(tensor.node, tensor.op_type, tensor.name, error, own_error, verdict))
    return layers


def _causes_error(error: float, own_error: float | None, input_error: float, tolerance: float) -> bool:
    if own_error is not None and own_error > tolerance:
        return True
    crosses_tolerance = input_error <= tolerance < error
    if not crosses_tolerance:
        return False
    if own_error is None:
        return error > _JUMP_FACTOR * input_error
    # The node was right when it ran alone, and a correct node can magnify a small error in its inputs. So it is
    # blamed only if its inputs had no error at all.
    return input_error == 0


def find_first_divergence(layers: Sequence[Layer], outputs_differ: bool) -> Divergence | None:
    """Return the first node that causes an error.

    If none does and the model's outputs differ all the same, return the first node at which small errors have added
    up to more than the tolerance.
    """
    for layer in layers:
        if layer.verdict == "causes":
            error = max(layer.own_error or layer.error, layer.error)
            return Divergence(layer.node, layer.op_type, layer.output, error, "node", (layer.node,))
    if outputs_differ:
        for layer in layers:
            if layer.verdict == "inherits":
                return Divergence(layer.node, layer.op_type, layer.output, layer.error, "drift", (layer.node,))
    return None
