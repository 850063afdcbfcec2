"""These tables list the types that a model's inputs and outputs may have. Each maps NumPy's name to OpenVINO's."""

NATIVE = {
    "bool": "boolean",
    "float16": "f16",
    "float32": "f32",
    "float64": "f64",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
}
"""The engine takes and returns these as NumPy arrays."""

AS_BYTES = {
    "bfloat16": "bf16",
    "float4_e2m1fn": "f4e2m1",
    "float8_e4m3fn": "f8e4m3",
    "float8_e5m2": "f8e5m2",
    "float8_e8m0fnu": "f8e8m0",
    "int4": "i4",
    "uint4": "u4",
}
"""The engine shows these under another NumPy type, so they are passed as raw memory."""

DTYPES = NATIVE | AS_BYTES

PRECISIONS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
"""OpenVINO's type for each float precision that an option can ask for."""
