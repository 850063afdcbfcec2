"""Where ONNX Runtime is known to give a wrong answer without a word."""

import ultra_infer as ui
from ultra_infer.graph import SATURATION, Node, computing_in, expand


def _is_dilated(node: Node) -> bool:
    return any(step > 1 for step in node.attribute("dilations", ()))


DEFECTS = (
    SATURATION,
    ui.Defect(
        "Cast CastLike",
        "it wraps around a float that is out of range, which ONNX leaves undefined and its reference may make zero",
        when=lambda node: node.output_dtype() in ("int2", "uint2", "int4", "uint4") and "float" in (node.dtype() or ""),
        warn=True,
    ),
    ui.Defect(
        "Attention",
        "its attention scores hold the lowest float where a causal mask puts -inf",
        when=lambda node: (
            node.output(3) and node.attribute("is_causal") and node.attribute("qk_matmul_output_mode") == 2
        ),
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
        when=lambda node: _is_dilated(node) and node.attribute("auto_pad").startswith("SAME"),
    ),
    ui.Defect(
        "AveragePool",
        "it divides by the wrong count where a dilated window overhangs the padding",
        when=lambda node: _is_dilated(node) and node.attribute("ceil_mode") and node.attribute("count_include_pad"),
    ),
    ui.Defect(
        "DFT STFT",
        "its float32 transform loses about two digits",
        when=lambda node: node.dtype() == "float32",
        repair=computing_in(float32="float64"),
        devices=("cpu",),
    ),
)
