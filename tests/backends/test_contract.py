import pytest

import ultra_infer as ui
from ultra_infer.conformance import contract_tests
from ultra_infer_ort import OrtBackend

test_ort = contract_tests("ort")
test_openvino = contract_tests("openvino")
test_reference = contract_tests("reference")

test_ort_on_cuda = pytest.mark.skipif(
    "gpu" not in OrtBackend.probe(ui.RuntimeOption()).devices, reason="needs onnxruntime-gpu and an NVIDIA GPU"
)(contract_tests("ort", device="gpu"))
