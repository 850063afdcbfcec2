"""The rewriting that a graph gets before atc compiles it."""

import ultra_infer as ui
from ultra_infer.graph import convert_floats


def lower(graph: ui.Graph, option: ui.RuntimeOption) -> ui.Graph:
    """Convert the graph's floats to float32 if the option asks for fp32.

    For fp32, atc is told to keep the graph's own types. fp16 needs no rewriting, because atc has a mode for it.
    """
    if option.precision == "fp32":
        return convert_floats(graph, "fp32")
    return graph
