"""The types that can go in and out: NumPy's name for each, and OpenVINO's."""

DTYPES = {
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

WEIGHT_TYPES = DTYPES | {"bfloat16": "bf16", "int4": "i4", "uint4": "u4"}
"""Weights of these types are mapped from their file as they are."""

PRECISIONS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
