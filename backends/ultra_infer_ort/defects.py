"""These rules list the nodes on which ONNX Runtime is known to give a wrong answer without an error.

A node that matches a rule is repaired if the rule's `repair` can do it, else warned about if the rule says `warn`,
and else refused. In a rule's reason, "it" is the engine.
"""

import ultra_infer as ui
from ultra_infer.graph import SATURATION, Node, computing_in, expand

_SUB_BYTE_INTEGERS = ("int2", "uint2", "int4", "uint4")

_ATTENTION_SCORES_OUTPUT = 3
_SCORES_WITH_MASK = 2
"""The `qk_matmul_output_mode` of Attention in which its scores come out with the mask added."""


def _casts_float_to_sub_byte_integer(node: Node) -> bool:
    return node.output_dtype() in _SUB_BYTE_INTEGERS and "float" in (node.dtype() or "")


def _outputs_causally_masked_scores(node: Node) -> bool:
    if not node.output(_ATTENTION_SCORES_OUTPUT) or not node.attribute("is_causal"):
        return False
    return bool(node.attribute("qk_matmul_output_mode") == _SCORES_WITH_MASK)


def _is_dilated(node: Node) -> bool:
    return any(dilation > 1 for dilation in node.attribute("dilations", ()))


def _is_dilated_with_same_padding(node: Node) -> bool:
    return _is_dilated(node) and node.attribute("auto_pad").startswith("SAME")


def _counts_padding_in_overhanging_dilated_window(node: Node) -> bool:
    return _is_dilated(node) and bool(node.attribute("ceil_mode") and node.attribute("count_include_pad"))


DEFECTS = (
    SATURATION,
    ui.Defect(
        "Cast CastLike",
        "it wraps around a float that is out of range, which ONNX leaves undefined and its reference may make zero",
        when=_casts_float_to_sub_byte_integer,
        warn=True,
    ),
    ui.Defect(
        "Attention",
        "its attention scores hold the lowest float where a causal mask puts -inf",
        when=_outputs_causally_masked_scores,
        repair=expand,
    ),
    ui.Defect(
        "Attention",
        "its float16 kernel rounds between steps, and ends two units off in the last place",
        when=lambda node: node.dtype() == "float16",
        repair=computing_in(float16="float32"),
        devices=("cpu",),
    ),
    ui.Defect(
        "AveragePool LpPool MaxPool",
        "its SAME padding ignores the dilations",
        when=_is_dilated_with_same_padding,
    ),
    ui.Defect(
        "AveragePool",
        "it divides by the wrong count where a dilated window overhangs the padding",
        when=_counts_padding_in_overhanging_dilated_window,
    ),
    ui.Defect(
        "DFT STFT",
        "its float32 transform loses about two digits",
        when=lambda node: node.dtype() == "float32",
        repair=computing_in(float32="float64"),
        devices=("cpu",),
    ),
)
