"""The rewriting that a graph gets before TensorRT parses it."""

import ultra_infer as ui
from ultra_infer.graph import convert_floats

_FLOAT_PRECISIONS = ("fp32", "fp16", "bf16")


def lower(graph: ui.Graph, option: ui.RuntimeOption) -> ui.Graph:
    """Convert the graph's floats to the precision that the option asks for.

    The network is strongly typed, so no builder flag can set its precision. int8 needs no rewriting: it comes from
    the Q/DQ nodes that the graph already has.
    """
    if option.precision in _FLOAT_PRECISIONS:
        return convert_floats(graph, option.precision)
    return graph
