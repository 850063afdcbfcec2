"""Where TensorRT is known to give a wrong answer without a word."""

import ultra_infer as ui

DEFECTS = (
    ui.Defect(
        "*",
        "it computes float64 as float32",
        when=lambda node: "float64" in (node.dtype(), node.output_dtype()),
        warn=True,
    ),
)
