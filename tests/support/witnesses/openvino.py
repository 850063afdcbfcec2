"""The witnesses of OpenVINO's defects."""

import sys
from pathlib import Path

import numpy as np

from support.witnesses import witness_from

# The engine has other kernels for each instruction set. These rules hold on every CPU, and are needed only on some.
HAS_AVX512 = "avx512f" in Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else False
NOT_NEEDED_HERE = ("without AVX-512",) if HAS_AVX512 else ("it takes NaN",)


def with_constant(operator, value, x, expected, kind="int64"):
    text = f"g ({kind}[1] x) => ({kind}[1] y) {{ c = Constant<value = {kind}[1] {{{value}}}>() y = {operator}(x, c) }}"
    return witness_from(text, np.array([x], kind), np.array([expected], kind))


WITNESSES = {
    "it reads a stored empty": witness_from(
        "g (int64[1] x) => (int64[?] y) { e = Constant<value = int64[0] {}>() "
        "s = Shape(e)  y = Concat<axis = 0>(s, x) }",
        np.int64([5]),
        np.int64([0, 5]),
    ),
    "it computes float64": "cast_DOUBLE_to_FLOAT",
    "it computes integers in 32 bits, and a stored": with_constant("Add", 2**40, 1, 2**40 + 1),
    "it adds integers in 32 bits": with_constant("Add", 2**31 - 2, 5, 2**31 + 3),
    "it computes this on integers as float32": with_constant("Mod", 2**24 + 1, -1, 2**24, "int32"),
    "it computes integers in 32 bits or as": with_constant("Mul", 2**20, 2**20, 2**40),
    "it computes integers in 32 bits, and a float": witness_from(
        "g (float[1] x) => (int64[1] y) { y = Cast<to = 7>(x) }", np.float32([2**40]), np.int64([2**40])
    ),
    "its short integers saturate": with_constant("Add", 100, 200, 44, "uint8"),
    "it mishandles negative and oversized": "bitshift_right_int32_negative_shift",
    "it shifts in at most 32 bits": witness_from(
        'g (uint8[1] x) => (uint8[1] y) { y = BitShift<direction = "LEFT">(x, n) }',
        np.uint8([200]),
        np.uint8([144]),
        n=np.uint8([1]),
    ),
    "it hides a Cast": "castlike_FLOAT_to_FLOAT8E4M3FN",
    "it does not saturate": "cast_FLOAT_to_FLOAT8E5M2",
    "it ignores round_mode": "cast_e8m0_FLOAT_to_FLOAT8E8M0",
    "it adds the zero point": "quantizelinear_uint16",
    "it rounds ties the other way": "dynamicquantizelinear",
    "it takes NaN": witness_from(
        "g (float[1] x) => (bool[1] y) { y = Greater(x, x) }", np.float32([np.nan]), np.bool_([False])
    ),
    "it gives the largest float": "reduce_max_empty_set",
    "without AVX-512, its bfloat16": "attention_4d_causal_padded_kv_bf16",
    "it ignores the window": "attention_local_window",
    "it misplaces the causal mask": "attention_4d_with_past_and_present_qk_matmul_bias_4d_mask_causal",
    "it keeps the constants": "hammingwindow",
    "it ignores the mode": "spacetodepth_crd_mode_example",
    "it ignores peepholes": "lstm_with_peepholes",
    "it ignores antialias": "resize_downsample_sizes_linear_antialias",
    "it ignores exclude_outside": "resize_upsample_scales_cubic_A_n0p5_exclude_outside",
    "it ignores keep_aspect_ratio_policy": "resize_upsample_sizes_nearest_not_larger",
    "its max mode": "roialign_mode_max",
    "it sorts the values": "unique_not_sorted_single_output",
    "it gives one-sided results": "dft_rfft",
    "its transform loses": "dft_opset19",
    "it keeps a last window": "maxpool_2d_ceil_output_size_reduce_by_one",
    "it can leave the result unwritten": "tile",
    "it crashes on cropping": "constant_pad_negative_pads",
    "it crashes on a tensor that is always empty": "groupedmatmul_zero_tokens_expanded",
    "it gives equal values": "top_k_same_values",
    "it drops a box": "nonmaxsuppression_iou_threshold_boundary",
}
