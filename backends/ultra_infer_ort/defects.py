"""Where ONNX Runtime is known to give a wrong answer without a word."""

import ultra_infer as ui

DEFECTS: tuple[ui.Defect, ...] = ()
