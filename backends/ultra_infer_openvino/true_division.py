"""This module keeps OpenVINO from computing `a / b` as `a * (1 / b)` where a repair needs the exact quotient.

No ONNX graph can ask for that. So the repair marks the quotient by its name, and the division then gets the hint with
which the engine protects its own arithmetic on shapes.
"""

from typing import Any

import ultra_infer as ui

TRUE_DIVISION = "TrueDivision"
"""The part of a tensor's name that marks it."""

_ENGINE_HINT = "nonconvertable_divide_0"


def keep_true_divisions(model: Any, graph: ui.Graph) -> None:
    """Give the hint to each marked division of an OpenVINO model. `graph` is what the model was read from."""
    if any(node.op_type == "Div" and TRUE_DIVISION in node.output[0] for node in graph.nodes()):
        _give_hints(model)


def _give_hints(model: Any) -> None:
    for node in model.get_ops():
        operator = node.get_type_name()
        if operator == "Divide" and any(TRUE_DIVISION in name for name in node.output(0).get_names()):
            node.get_rt_info()[_ENGINE_HINT] = True
        elif operator in ("Loop", "TensorIterator"):
            _give_hints(node.get_function())
        elif operator == "If":
            _give_hints(node.get_then_body())
            _give_hints(node.get_else_body())
