"""These rules cover the Fourier transform."""

import ultra_infer as ui
from ultra_infer.graph import Node

_DFT_AXIS = 2


def _is_one_sided_or_has_computed_axis(node: Node) -> bool:
    if node.attribute("onesided"):
        return True
    return bool(node.input(_DFT_AXIS)) and node.constant(_DFT_AXIS) is None


RULES = (
    ui.Defect(
        "DFT",
        "it gives one-sided results the wrong shape, and ignores an axis that is not stored",
        when=_is_one_sided_or_has_computed_axis,
    ),
    ui.Defect("DFT", "its transform loses about two digits", warn=True),
)
