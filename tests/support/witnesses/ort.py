"""The witnesses of ONNX Runtime's defects."""

NOT_NEEDED_HERE = ()

WITNESSES = {
    "its attention scores": "attention_4d_with_past_and_present_qk_matmul_bias_3d_mask_causal",
    "its float16 kernel": "attention_4d_causal_fp16",
    "its SAME padding": "averagepool_1d_dilations_same_upper",
    "its float32 transform": "dft",
}
