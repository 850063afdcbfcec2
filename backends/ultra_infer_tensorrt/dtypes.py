"""The data types that a model's inputs and outputs may have on TensorRT."""

DTYPES = {
    "bfloat16": "BF16",
    "bool": "BOOL",
    "float16": "HALF",
    "float32": "FLOAT",
    "int8": "INT8",
    "int32": "INT32",
    "int64": "INT64",
    "uint8": "UINT8",
}
"""The name in `tensorrt.DataType` for each NumPy name."""

NUMPY_NAMES = {tensorrt_name: numpy_name for numpy_name, tensorrt_name in DTYPES.items()}
"""The NumPy name for each name in `tensorrt.DataType`."""
