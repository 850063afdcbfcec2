"""The types that can go in and out: NumPy's name for each, and ACL's number."""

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
NAMES = {number: name for name, number in DTYPES.items()}
