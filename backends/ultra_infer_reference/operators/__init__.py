"""These modules compute ONNX's operators in NumPy, one family to a module, from the text of the specification.

An operator is a plain function. It takes the node's inputs by position, with None for an absent one, and its
attributes by keyword. It returns an array, or a tuple for several outputs. It never writes to an input.
"""

from ultra_infer_reference.operators import (  # noqa: F401 - Importing a family registers its operators.
    activations,
    arithmetic,
    control_flow,
    conversion,
    convolution,
    fourier,
    indexing,
    matrices,
    normalisation,
    pooling,
    quantisation,
    recurrent,
    reductions,
    regions,
    resizing,
    sampling,
    sequences,
    shapes,
    training,
)
from ultra_infer_reference.operators.registry import find_operator

__all__ = ["find_operator"]
