"""These rules list the nodes on which the reference is known to give a wrong answer without an error.

A node that matches a rule is repaired if the rule can do it, and else refused. In a reason, "it" is the backend.
"""

import onnx

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement


def _gives_probabilities_of_many_classes(node: Node) -> bool:
    """The node has one `prob_a` for each pair of classes, if it has any."""
    return len(node.attribute("prob_a", ())) > 1


def _is_float16_log_sum_exp(node: Node) -> bool:
    total = node.producer(0)
    if total is None or total.op_type != "ReduceSum" or node.dtype() != "float16":
        return False
    terms = total.producer(0)
    return terms is not None and terms.op_type == "Exp"


def _sum_again_in_float32(node: Node) -> list[onnx.NodeProto]:
    total = node.producer(0)
    assert total is not None
    attributes = {attribute.name: total.attribute(attribute.name) for attribute in total.proto.attribute}
    new = Replacement(node)
    wide_total = new.op("ReduceSum", new.cast(total.input(0), "float32"), *total.proto.input[1:], **attributes)
    return new.giving(new.cast(new.op("Log", wide_total), "float16"))


DEFECTS = (
    ui.Defect(
        "Log",
        "it rounds a float16 sum of exponentials, and so loses a logarithm near zero",
        when=_is_float16_log_sum_exp,
        repair=_sum_again_in_float32,
    ),
    ui.Defect(
        "SVMClassifier",
        "it combines the pairwise probabilities of more than two classes wrongly",
        when=_gives_probabilities_of_many_classes,
    ),
)
