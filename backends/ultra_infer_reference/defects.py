"""These rules list the nodes on which `onnx.reference` gives a wrong answer, and which `operators` does not replace.

A node that matches a rule is refused, so the backend has no vote on it. In a rule's reason, "it" is the backend.
"""

import ultra_infer as ui
from ultra_infer.graph import Node


def _gives_probabilities_of_many_classes(node: Node) -> bool:
    """The node has one `prob_a` for each pair of classes, if it has any."""
    return len(node.attribute("prob_a", ())) > 1


DEFECTS = (
    ui.Defect(
        "SVMClassifier",
        "it combines the pairwise probabilities of more than two classes wrongly",
        when=_gives_probabilities_of_many_classes,
    ),
)
