"""The types that can go in and out, by NumPy's names."""

DTYPES = (
    *("bool", "float16", "float32", "float64", "object"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)
