"""The cases in which TensorRT is known to give a wrong answer without reporting an error."""

import ultra_infer as ui
from ultra_infer.graph import Node


def _uses_float64(node: Node) -> bool:
    return "float64" in (node.dtype(), node.output_dtype())


DEFECTS = (ui.Defect("*", "it computes float64 as float32", when=_uses_float64, warn=True),)
