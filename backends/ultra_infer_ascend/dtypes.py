"""The data types that a model's inputs and outputs may have on an Ascend NPU."""

DTYPES = {
    "bfloat16": 27,
    "bool": 12,
    "float16": 1,
    "float32": 0,
    "float64": 11,
    "int8": 2,
    "int16": 6,
    "int32": 3,
    "int64": 9,
    "uint8": 4,
    "uint16": 7,
    "uint32": 8,
    "uint64": 10,
}
"""ACL's number for each NumPy name."""

NUMPY_NAMES = {number: name for name, number in DTYPES.items()}
"""The NumPy name for each of ACL's numbers."""
