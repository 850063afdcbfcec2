"""These rules cover graphs that resemble a layer normalisation, which ONNX Runtime's optimiser then takes them for.

The optimiser checks little more than the order of the operators. So the rules describe the one form that is fused
rightly, and keep the fusion off anything else.
"""

import ultra_infer as ui
from ultra_infer.graph import Node
from ultra_infer_ort.defects.passes import without_passes
from ultra_infer_ort.defects.tracing import readers, source, stored, stored_number, stored_shape, upstream

_SCALE, _BIAS = 1, 2


def _is_unusual_spelt_out_norm(root: Node) -> bool:
    """Return whether a Sqrt is part of `x / sqrt(mean(x ** 2) + epsilon)`, in any but the usual form."""
    divisions = list(readers(root, "Div"))
    addition = source(root, 0, "Add")
    if addition is None or not divisions:
        return False
    for position in (0, 1):
        variance = source(addition, position, "ReduceMean")
        square = source(variance, 0, "Pow", "Mul")
        if variance is None or square is None:
            continue
        is_usual = (
            stored_number(addition, 1 - position) is not None
            and _averages_last_axis(variance)
            and _squares_usual_deviation(square)
            and all(at == 1 and _have_same_input(division, square) for division, at in divisions)
        )
        if not is_usual:
            return True
    return False


def _averages_last_axis(mean: Node) -> bool:
    stored_axes = stored(mean, 1)
    axes = mean.attribute("axes", ()) if stored_axes is None else stored_axes.ravel()
    return bool(mean.attribute("keepdims")) and len(axes) == 1 and _is_last_axis(mean, axes[0])


def _is_last_axis(node: Node, axis: int) -> bool:
    return axis == -1 or (axis >= 0 and len(node.shape(0) or ()) == axis + 1)


def _squares_usual_deviation(square: Node) -> bool:
    """Return whether the node squares a tensor that is either not centred at all, or centred on its last axis."""
    is_square = stored_number(square, 1) == 2 if square.op_type == "Pow" else square.input(0) == square.input(1)
    if not is_square:
        return False
    centring = source(square, 0, "Sub")
    if centring is None:
        return True
    mean = source(centring, 1, "ReduceMean")
    if mean is None:
        return source(centring, 0, "ReduceMean") is None
    return _averages_last_axis(mean) and _have_same_input(centring, mean)


def _have_same_input(first: Node, second: Node) -> bool:
    """Return whether two nodes' first inputs hold the same values. Some exporters centre the same tensor twice."""
    first, _ = upstream(first, 0, ("Cast", "Identity"))
    second, _ = upstream(second, 0, ("Cast", "Identity"))
    if first.input(0) == second.input(0):
        return True
    first_centring, second_centring = source(first, 0, "Sub"), source(second, 0, "Sub")
    if first_centring is None or second_centring is None:
        return False
    return list(first_centring.proto.input) == list(second_centring.proto.input)


def _is_unusual_norm_of_a_sum(node: Node) -> bool:
    """The fused operators normalise the last axis, and have a scale and a bias for each of its elements."""
    if source(node, 0, "Add") is None:
        return False
    if not _is_last_axis(node, node.attribute("axis")):
        return True
    shapes = [stored_shape(node, index) or node.shape(index) for index in (_SCALE, _BIAS) if node.input(index)]
    return any(shape is None or len(shape) != 1 or shape[0] <= 1 for shape in shapes)


DEFECTS = (
    ui.Defect(
        "Sqrt",
        "its optimiser takes what only resembles a layer normalisation for one",
        when=_is_unusual_spelt_out_norm,
        repair=without_passes("LayerNormFusionL1", "LayerNormFusionL2", "SimplifiedLayerNormFusion"),
    ),
    ui.Defect(
        "LayerNormalization",
        "its optimiser fuses an Add with a layer normalisation whatever its axis and the shape of its scale",
        when=_is_unusual_norm_of_a_sum,
        repair=without_passes("SkipLayerNormFusion", "EmbedLayerNormFusion"),
    ),
)
