"""These tables list the types that a model's inputs and outputs may have on ONNX Runtime, by NumPy's names."""

NATIVE = (
    "bool",
    "float16",
    "float32",
    "float64",
    "object",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
)
"""The engine takes and returns these as NumPy arrays. The type "object" is text."""

AS_BYTES = (
    "bfloat16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "int2",
    "int4",
    "uint2",
    "uint4",
)
"""The engine's Python module does not know these as arrays, so they are passed as raw memory."""

DTYPES = NATIVE + AS_BYTES
