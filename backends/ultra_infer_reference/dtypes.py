"""This table lists the types that a model's inputs and outputs may have, by NumPy's names: all that ONNX has."""

import onnx

DTYPES = tuple(
    onnx.helper.tensor_dtype_to_np_dtype(data_type).name for data_type in sorted(onnx.helper.get_all_tensor_dtypes())
)
