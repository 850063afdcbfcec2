"""The types that can go in and out: NumPy's name for each, and TensorRT's."""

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
