"""The witnesses of OpenVINO's defects."""

import sys
from pathlib import Path

import numpy as np

from support.witnesses import witness_from

f32, i32, i64 = np.float32, np.int32, np.int64

# The engine has other kernels for each instruction set. These rules hold on every CPU, and are needed only on some.
HAS_AVX512 = "avx512f" in Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else False
SEEN_ONLY_WITH_AVX512 = (
    "it fuses a sum into the convolution",
    "it fuses arithmetic into a reduction",
    "it mixes up its memory layouts where a result",
    "it takes NaN",
    "it writes out the branch",
    "its integer kernel mixes up",
)
SEEN_ONLY_WITHOUT_AVX512 = (
    "in a fused kernel it overwrites",
    "without AVX-512",
    "it casts NaN",
    "it crashes on fusing a normalisation",
    "it fails or crashes on resizing",
    "it fuses a value for each channel",
    "it fuses the division",
    "it merges arithmetic into the search",
    "it mixes up shared weights",
    "it reduces quantised values",
    "it shifts bytes",
)
NEEDS_A_SECOND_CALL = ("where it drops the only node",)  # test_openvino.py makes that call.
NOT_NEEDED_HERE = (*(SEEN_ONLY_WITHOUT_AVX512 if HAS_AVX512 else SEEN_ONLY_WITH_AVX512), *NEEDS_A_SECOND_CALL)


def with_constant(operator, value, x, expected, kind="int64"):
    text = f"g ({kind}[1] x) => ({kind}[1] y) {{ c = Constant<value = {kind}[1] {{{value}}}>() y = {operator}(x, c) }}"
    return witness_from(text, np.array([x], kind), np.array([expected], kind))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def case(signature, body, inputs, expected, opset=18, **stored):
    """A witness whose floats may differ from the expected ones by rounding."""
    return witness_from(f"g {signature} {{ {body} }}", inputs, expected, opset, rtol=1e-5, **stored)


NOTHING = np.zeros((0, 2), f32)
ROWS = f32([[1, 1], [3, 3]])
SQUARE = np.arange(36, dtype=f32).reshape(6, 6)
SIGNALS = np.arange(60, dtype=f32).reshape(4, 3, 5)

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
    "it sums integers as float32": witness_from(
        "g (float[2] x) => (int32[1] y) { n = Cast<to = 6>(x)  y = ReduceSum(n) }", f32([2**30, 1]), i32([2**30 + 1])
    ),
    "it drops a Slice before this": witness_from(
        "g (float[3] x, int64[1] i) => (float[1] y) { t = Slice(x, start, end)  y = GatherElements(t, i) }",
        {"x": f32([1, 2, 3]), "i": i64([-1])},
        f32([2]),
        start=i64([0]),
        end=i64([2]),
    ),
    "it takes fixed data for the lower bound": witness_from(
        "g (float x) => (float[1, 1] y) { y = Clip(k, x, high) }", f32(1), f32([[1]]), k=f32([[0.5]]), high=f32(7)
    ),
    "it crashes on the shape of a gathered scalar": case(
        "(float[n] x, int64 i) => (int64[?] y)",
        "g = Gather(x, i)  y = Shape(g)",
        {"x": f32([2, 1]), "i": np.array(0)},
        i64([]),
    ),
    "it takes data times stored bytes": case(
        "(float[1, 2, 2] x, int64[n] i) => (float[1, 2, ?] y)",
        "w = Cast<to = 1>(k)  m = Mul(x, w)  y = Gather<axis = 2>(m, i)",
        {"x": f32([[[1, -2], [2, 1]]]), "i": i64([1, 0])},
        f32([[[-16, 8], [8, 16]]]),
        k=np.int8([[[8]]]),
    ),
    "it subtracts fixed values from a zero point": case(
        "(int8[2] z, float[2] x) => (float[1, 2] y, uint8[2] q)",
        "y = DequantizeLinear(k, scales, z)  q = QuantizeLinear(x, s)",
        {"z": np.int8([0, 5]), "x": f32([1, 2])},
        [f32([[-52, 132]]), np.uint8([4, 8])],
        k=np.int8([[-26, 49]]),
        scales=f32([2, 3]),
        s=f32(0.25),
    ),
    "it quantises straight to the type": case(
        "(float[1, 1, 1, 2] x) => (uint8[1, 1, 1, 2] y)",
        "q = QuantizeLinear(x, s, z)  y = Cast<to = 2>(q)",
        f32([[[[-1, 1]]]]),
        np.uint8([[[[254, 2]]]]),
        s=f32(0.5),
        z=np.int8(0),
    ),
    "it folds a summand into the zero points": case(
        "(float[2] x) => (float[2, 2] y, uint8[2] q)",
        "q = QuantizeLinear(x, s)  d = DequantizeLinear(w, scales)  y = Add(d, k)",
        f32([1, 2]),
        [f32([[11, 14], [23, 28]]), np.uint8([1, 2])],
        s=f32(1),
        w=np.uint8([[1, 2], [3, 4]]),
        scales=f32([1, 2]),
        k=f32([[10], [20]]),
    ),
    "its integer kernel mixes up several filters": case(
        "(float[3, 2, 4] x) => (float[3, 6, 3] y)",
        "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  w = DequantizeLinear(k, s)  "
        "c = Conv<group = 2>(d, w, b)  r = QuantizeLinear(c, s, z)  y = DequantizeLinear(r, s, z)",
        np.tile(f32([[1, 2, 3, 4], [4, 3, 2, 1]]), (3, 1, 1)),
        np.tile(f32([[2, 4, 6], [5, 7, 9], [8, 12, 16], [11, 9, 7], [10, 8, 6], [19, 15, 11]]), (3, 1, 1)),
        s=f32(0.5),
        z=np.int8(0),
        k=np.int8([[[4, 0]], [[0, 4]], [[4, 4]]] * 2),
        b=f32([0, 1, 2, 3, 4, 5]),
    ),
    "it fuses a sum into the convolution": case(
        "(float[n, 1, 3, 3] x, float[n, 1, 2, 2] z) => (float[?, 1, 2, 2] y)",
        "c = Conv(x, w)  y = Add(z, c)",
        {"x": np.ones((2, 1, 3, 3), f32), "z": np.full((2, 1, 2, 2), 10, f32)},
        np.full((2, 1, 2, 2), 20, f32),
        w=f32([[[[1, 2], [3, 4]]]]),
    ),
    "it mixes up its memory layouts where a result": case(
        "(float[2, 3, 2, 2] x) => (float[1, 2, 3, 2, 2] y)",
        "t = ConvTranspose(x, w)  y = Expand(t, sizes)",
        np.arange(24, dtype=f32).reshape(2, 3, 2, 2),
        np.arange(24, dtype=f32).reshape(1, 2, 3, 2, 2).sum(2, keepdims=True).repeat(3, 2),
        w=np.ones((3, 1, 1, 1), f32),
        sizes=i64([1, 1, 3, 1, 1]),
    ),
    "it fuses arithmetic into a reduction": case(
        "(int32[2, 4, 3] x) => (int32[2, 3] y)",
        "t = ReduceSum<keepdims = 0>(x, axes)  y = Neg(t)",
        np.arange(24, dtype=i32).reshape(2, 4, 3),
        -i32([[18, 22, 26], [66, 70, 74]]),
        axes=i64([1]),
    ),
    "its short integers saturate": [
        with_constant("Add", 100, 200, 44, "uint8"),
        case(
            "(int8[n, m] x, int8[m] z) => (int8[n, m] y)",
            "y = Div(x, z)",
            {"x": np.full((8, 10), -38, np.int8), "z": np.full(10, 3, np.int8)},
            np.full((8, 10), -12, np.int8),
        ),
    ],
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
    "it gives equal values": "top_k_same_values",
    "it drops a box": "nonmaxsuppression_iou_threshold_boundary",
    # Empty tensors
    "it moves arithmetic before": case(
        "(float[n, m] x) => (float[?, ?] y)",
        "s = Shape(x)  g = ConstantOfShape(s)  y = Add(g, k)",
        NOTHING,
        NOTHING,
        k=f32(1),
    ),
    "it gives the limit of int32": case("(int64[0] x) => (int64[1] y)", "y = ReduceMin(x)", i64([]), i64([2**63 - 1])),
    "it fails or crashes on an operand": case(
        "(float[3, 0] x, float[0, 3] z) => (float[3, 1] y)",
        'y = Einsum<equation = "ij,jk,kl->il">(x, z, w)',
        {"x": np.zeros((3, 0), f32), "z": np.zeros((0, 3), f32)},
        np.zeros((3, 1), f32),
        w=np.ones((3, 1), f32),
    ),
    "it can broadcast a length": case(
        "(float[0, n, m] x) => (float[0, ?, ?] y)",
        "s = Shape(x)  g = ConstantOfShape(s)  y = Max(e, g)",
        np.zeros((0, 0, 2), f32),
        np.zeros((0, 0, 2), f32),
        e=np.zeros((0, 1, 1), f32),
    ),
    "it loses a dynamic length": case(
        "(float[n, 0] x) => (float[?, 1, 0] y)",
        "r = Relu(x)  y = Unsqueeze(r, a)",
        NOTHING.T,
        np.zeros((2, 1, 0), f32),
        a=i64([1]),
    ),
    "it loses other lengths": case(
        "(float[a, 1, b] x) => (float[?, ?] y)",
        "all, nothing = Split<axis = -1>(x, lengths)  y = Squeeze(nothing, axes)",
        np.ones((6, 1, 2), f32),
        np.zeros((6, 0), f32),
        lengths=i64([2, 0]),
        axes=i64([1]),
    ),
    "it takes a length of 0": case(
        "(float[a, b, c] x) => (float[?, ?] y)", "y = Flatten<axis = 2>(x)", np.zeros((3, 0, 2), f32), NOTHING, 11
    ),
    "it crashes on a stored condition": case(
        "(float[1] x) => (float[?] y)", "y = Compress<axis = 0>(x, c)", f32([1]), f32([]), c=np.bool_([False])
    ),
    "it crashes on, or misshapes": [
        "groupedmatmul_zero_tokens_expanded",
        case("(float[1] x) => (float[0, 2] y)", "y = Add(x, e)", f32([1]), NOTHING, e=NOTHING),
    ],
    "it crashes on gathering": case(
        "(float[4, 0, 5] x, int64 i) => (float[4, 0] y)",
        "y = Gather<axis = 2>(x, i)",
        {"x": np.zeros((4, 0, 5), f32), "i": np.array(1)},
        np.zeros((4, 0), f32),
    ),
    "it drops an empty operand": case(
        "(float[n, m] x) => (float[?, ?] y)", "y = Concat<axis = 1>(x, e)", NOTHING, np.zeros((0, 4), f32), e=NOTHING
    ),
    "it leaves a sum of no": case(
        "(float[n, m] x) => (float[?, ?] y)", "y = MatMul(x, e)", NOTHING.T, np.zeros((2, 2), f32), e=NOTHING
    ),
    "it makes a vector of a scalar": case(
        "(float x) => (float y)", "y = Expand(x, s)", np.array(2, f32), np.array(2, f32), s=i64([])
    ),
    # Numbers
    "it casts NaN": case("(float[2] x) => (bool[2] y)", "y = Cast<to = 9>(x)", f32([np.nan, 0]), np.bool_([1, 0])),
    "where it drops the only node": case("(float[n, m] x) => (float[?, ?] y)", "y = Cast<to = 1>(x)", ROWS, ROWS),
    "it shifts bytes": case(
        "(uint8[n, m] x) => (uint8[?, ?] y)",
        'y = BitShift<direction = "RIGHT">(x, k)',
        np.full((2, 20), 3, np.uint8),
        np.uint8([[0] * 20, [1] * 20]),
        k=np.uint8([[2], [1]]),
    ),
    "it takes quantising to 16 bits": case(
        "(float[4] x) => (uint16[4] y)",
        "y = QuantizeLinear(x, s, z)",
        f32([0.7, -1.6, 1e6, 2.5]),
        np.uint16([1, 0, 65535, 2]),
        21,
        s=f32(1),
        z=np.uint16(0),
    ),
    "it casts the first output": case(
        "(float[2] x) => (float[1] a, bool[1] y)",
        "a, b = Split<num_outputs = 2>(x)  y = Cast<to = 9>(b)",
        f32([3, 0]),
        [f32([3]), np.bool_([False])],
    ),
    "it gives a vector for a shift": case(
        "(uint8 x) => (uint8 y)",
        'y = BitShift<direction = "RIGHT">(x, x)',
        np.array(1, np.uint8),
        np.array(0, np.uint8),
    ),
    "it misorders slices": [
        case(
            "(uint8[n, m] x) => (int64[?] y)",
            "u, y = Unique<axis = 0>(x)",
            np.uint8([[244, 255], [0, 0], [255, 0], [255, 255]]),
            i64([1, 0, 2, 3]),
        ),
        case(
            "(int8[4, 3] x) => (int64[?] y)",
            "u, y = Unique<axis = 1>(x)",
            np.int8([[0, -1, 1], [-2, 1, -2], [0, -1, 1], [0, 2, -2]]),
            i64([1, 0, 2]),
        ),
    ],
    "it fills an unsigned": case(
        "(uint32[n] x, uint32[m] z) => (uint32[?] y)",
        'y = BitShift<direction = "RIGHT">(x, z)',
        {"x": np.uint32([200, 9] * 10), "z": np.uint32([33, 1] * 10)},
        np.uint32([0, 4] * 10),
    ),
    "it applies the scales": case(
        "(float[n, m] x) => (uint8[n, m] y)",
        "y = QuantizeLinear<axis = 0>(x, s)",
        4 * ROWS,
        np.uint8([[4, 4], [3, 3]]),
        s=f32([1, 4]),
    ),
    "it computes wide unsigned": case(
        "(uint32[1] x) => (uint32[1] y)", "t = BitwiseNot(x)  y = Sign(t)", np.uint32([1]), np.uint32([1])
    ),
    "it rounds after an offset": case(
        "(float[2] x) => (int16[2] y)",
        "y = QuantizeLinear(x, s, z)",
        f32([1.5, -1.5]),
        np.int16([2, -2]),
        21,
        s=f32(1),
        z=np.int16(0),
    ),
    "it takes the scales": case(
        "(float[1, 4] x) => (float[1, 4] y)",
        "w = DequantizeLinear<axis = 0>(q, s)  y = MatMul(x, w)",
        f32([[1, 1, 1, 1]]),
        f32([[15] * 4]),
        21,
        q=np.ones((4, 4), np.int8),
        s=f32([1, 2, 4, 8]),
    ),
    "it reduces quantised values": case(
        "(float[3, 4, 5] x) => (float[3, 5] y)",
        "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = ReduceSum<keepdims = 0>(d, axes)",
        SIGNALS.reshape(3, 4, 5),
        SIGNALS.reshape(3, 4, 5).sum(axis=1),
        s=f32(0.5),
        z=np.int8(0),
        axes=i64([1]),
    ),
    "it merges arithmetic into the search": case(
        "(float[3] x) => (int64[1] y)",
        "i = ArgMax<keepdims = 0, select_last_index = 1>(x)  y = Div(i, k)",
        f32([5, 1, 5]),
        i64([2]),
        k=i64([1]),
    ),
    "it takes an attribute of zero": case(
        "(float[1] x) => (float[1] y)", "y = HardSigmoid<alpha = 0.25, beta = 0.0>(x)", f32([1]), f32([0.25])
    ),
    "it keeps 16-bit integers": case(
        "(int32[3] x) => (float[3] y)",
        "t = Cast<to = 5>(x)  y = Cast<to = 1>(t)",
        i32([70000, -3, 32768]),
        f32([70000 - 65536, -3, -32768]),
    ),
    "it multiplies by the reciprocal": case(
        "(float[2] x) => (float[2] y)", "q = Div(x, k)  y = Ceil(q)", f32([21, 42]), f32([3, 6]), k=f32(7)
    ),
    "it takes the remainder": case(
        "(float[4] x) => (float[4] y)",
        "y = Mod<fmod = 1>(x, k)",
        f32([1e9, -5.5, 3, 1]),
        np.fmod(f32([1e9, -5.5, 3, 1]), f32([7, 2, np.inf, 0.1])),
        k=f32([7, 2, np.inf, 0.1]),
    ),
    "it masks by multiplying": [
        case("(float[2] x) => (float[2] y)", "y = ThresholdedRelu(x)", f32([-np.inf, 2]), f32([0, 2])),
        case("(float[3] x) => (float[3] y)", "y = Shrink<bias = 1.0>(x)", f32([-np.inf, 0.2, 3]), f32([-np.inf, 0, 2])),
    ],
    "it crashes on a missing bound": case(
        "(float[1, 1] x) => (float[2, 1] y)",
        't = Resize<coordinate_transformation_mode = "half_pixel_symmetric">(x, , , s)  y = Clip(t)',
        f32([[3]]),
        f32([[3], [3]]),
        20,
        s=i64([2, 1]),
    ),
    "it skips the whole formula": [
        case("(float[2] x) => (float[2] y)", "y = ReduceL1<noop_with_empty_axes = 1>(x)", f32([-1, 2]), f32([1, 2])),
        case("(float[1] x) => (float[1] y)", "y = ReduceLogSum<noop_with_empty_axes = 1>(x)", f32([np.e]), f32([1])),
    ],
    "it adds an epsilon": case(
        "(float[2, 2] x) => (float[2, 2] y)",
        "y = LpNormalization(x)",
        f32([[3e-6, 4e-6], [0, 0]]),
        f32([[0.6, 0.8], [0, 0]]),
    ),
    "it misplaces a window of even": case(
        "(float[1, 2, 1, 1] x) => (float[1, 2, 1, 1] y)",
        "y = LRN<size = 2, alpha = 2.0, beta = 1.0>(x)",
        f32([1, 2]).reshape(1, 2, 1, 1),
        f32([1 / 6, 2 / 5]).reshape(1, 2, 1, 1),
    ),
    "it marks any one": case(
        "(float[1, 20] x) => (float[1, 20] y)", "y = Hardmax(x)", f32([[0] + [1] * 19]), f32([[0, 1] + [0] * 18])
    ),
    # Recurrent cells
    "it misshapes what is computed": case(
        "(float[1, 2, 1] x) => (float[?, ?, ?] y)",
        "s, h = RNN<hidden_size = 3, clip = 2.0>(x, w, r)  y = Neg(h)",
        f32([[[1], [3]]]),
        -np.tanh(f32([[[1] * 3, [2] * 3]])),
        w=np.ones((1, 3, 1), f32),
        r=np.ones((1, 3, 3), f32),
    ),
    "it ignores sequence_lens": case(
        "(float[t, n, c] x) => (float[?, ?, ?] y)",
        "all, y = RNN<hidden_size = 1>(x, w, w, , lengths)",
        np.ones((2, 2, 1), f32),
        f32([[[np.tanh(1 + np.tanh(1))], [np.tanh(1)]]]),
        w=f32([[[1]]]),
        lengths=i32([2, 1]),
    ),
    "it knows three activations": case(
        "(float[1, 1, 1] x) => (float[2, 1, 1] y)",
        'all, y = GRU<hidden_size = 1, direction = "bidirectional", activations = ["Sigmoid", "Tanh", "Sigmoid", '
        '"Relu"]>(x, w, w)',
        f32([[[2]]]),
        f32([[[sigmoid(-2) * np.tanh(2)]], [[sigmoid(-2) * 2]]]),
        w=np.ones((2, 3, 1), f32),
    ),
    # Windows and resampling
    "it fails or crashes on resizing": case(
        "(float[1, 1, 2, 2] x) => (float[2, 1, 2, 2] y)",
        "y = Resize(x, , s)",
        ROWS.reshape(1, 1, 2, 2),
        np.tile(ROWS, (2, 1, 1, 1)),
        s=f32([2, 1, 1, 1]),
    ),
    "it scales up the norm": case(
        "(float[n, c, w] x) => (float[?, ?, ?] y)",
        "y = LpPool<kernel_shape = [2], strides = [3], dilations = [2], p = 1, ceil_mode = 1>(x)",
        f32([[[1, 2, 4, 8]]]),
        f32([[[5, 8]]]),
        22,
    ),
    "it mixes up its memory": case(
        "(float[n, 1, h, w] x) => (float[?, 3, ?, ?] y)",
        "y = Tile(x, r)",
        f32([[[[1, 2], [3, 4]]]]),
        np.tile(f32([[[[1, 2], [3, 4]]]]), (2, 3, 1, 3)),
        r=i64([2, 3, 1, 3]),
    ),
    "its cubic mode": case(
        "(float[2, 2, 2] x) => (float[4, 4, 4] y)",
        'y = Resize<mode = "cubic">(x, , s)',
        np.full((2, 2, 2), 7, f32),
        np.full((4, 4, 4), 7, f32),
        s=f32([2, 2, 2]),
    ),
    "it takes one sample": case(
        "(float[1, 1, 1, 3] x) => (float[1, 1, 1, 1] y)",
        "y = RoiAlign(x, box, image)",
        f32([[[[0, 0, 9]]]]),
        f32([[[[3]]]]),
        box=f32([[0, 0, 3, 1]]),
        image=i64([0]),
    ),
    "it misplaces or ignores the padding": [
        case(
            "(float[n, c, w] x) => (float[?, ?, ?] y)",
            "y = ConvTranspose<strides = [2], output_shape = [2]>(x, k)",
            f32([[[1, 2]]]),
            f32([[[10, 2]]]),
            k=f32([[[1, 10]]]),
        ),
        case(
            "(float[n, c, w] x) => (float[?, ?, ?] y)",
            'y = ConvTranspose<auto_pad = "SAME_LOWER">(x, k)',
            f32([[[1, 2]]]),
            f32([[[12, 20]]]),
            k=f32([[[1, 10]]]),
        ),
    ],
    "it counts what overhangs": case(
        "(float[n, c, d, h, w] x) => (float[?, ?, ?, ?, ?] y)",
        "y = AveragePool<kernel_shape = [1, 1, 3], strides = [1, 1, 2], pads = [0, 0, 1, 0, 0, 0], ceil_mode = 1, "
        "count_include_pad = 1>(x)",
        f32([[[[[3, 6, 2]]]]]),
        f32([[[[[3, 4]]]]]),
    ),
    "where it gives indices": case(
        "(float[1, 1, 2, 2] x) => (int64[1, 1, 1, 1] y)",
        "m, y = MaxPool<kernel_shape = [2, 2], storage_order = 1>(x)",
        f32([[[[0, 9], [1, 2]]]]),
        i64([[[[2]]]]),
    ),
    "it gives a channel's first index": case(
        "(uint8[1, 1, 2, 4] x) => (int64[1, 1, 1, 2] y)",
        "m, y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)",
        np.uint8([[[[0, 9, 0, 0], [1, 2, 0, 0]]]]),
        i64([[[[1, 2]]]]),
    ),
    "it writes out the branch": case(
        "(int32[2, 4, 3] x) => (int32[2, 3] y)",
        "t = ReduceSum<keepdims = 0>(x, axes)  y = If(c) <"
        "then_branch = a () => (int32[2, 3] p) { p = Abs(t) }, else_branch = b () => (int32[2, 3] q) { q = Neg(t) }>",
        np.arange(24, dtype=i32).reshape(2, 4, 3),
        -i32([[18, 22, 26], [66, 70, 74]]),
        axes=i64([1]),
        c=np.array(False),
    ),
    "it lacks half_pixel_symmetric": "resize_upsample_scales_linear_half_pixel_symmetric",
    "it divides by a rounded scale": case(
        "(float[1, 1, 1, 20] x) => (float[1, 1, 1, 6] y)",
        'y = Resize<nearest_mode = "round_prefer_ceil">(x, , , s)',
        np.arange(20, dtype=f32).reshape(1, 1, 1, 20),
        f32([[[[1, 5, 8, 11, 15, 18]]]]),
        s=i64([1, 1, 1, 6]),
    ),
    # Inputs that are not stored
    "it fails to split": case(
        "(float[n] x) => (float[?] y, float[?] z)",
        "y, z = Split<num_outputs = 2>(x)",
        f32([1, 2, 3]),
        [f32([1, 2]), f32([3])],
    ),
    "it ignores a value that is not": case(
        "(float[1] x, float v) => (float[2] y)",
        "y = Pad(x, p, v)",
        {"x": f32([1]), "v": np.array(7, f32)},
        f32([7, 1]),
        p=i64([1, 0]),
    ),
    "it crashes on axes": case(
        "(float[2, 2] x, int64[1] axes) => (float[?, ?] y)",
        "y = Slice(x, a, b, axes)",
        {"x": ROWS, "axes": i64([-2])},
        ROWS[1:],
        a=i64([1]),
        b=i64([2**63 - 1]),
    ),
    "it gives values where": case(
        "(int32 x) => (int32[?] y)", "y = Range(a, x, d)", np.array(5, i32), i32([]), a=i32(4), d=i32(-2)
    ),
    "it gives the last tensor": case(
        "(float[1] x, int64 i) => (float[1] y)",
        "n = Neg(x)  s = SequenceConstruct(x, n)  y = SequenceAt(s, i)",
        {"x": f32([1]), "i": np.array(-2)},
        f32([1]),
    ),
    # Fusions
    "it crashes on moving two steps": case(
        "(float[2, 3, 4, 4] x) => (uint8[4, 3, 4, 4] y)",
        "c = Concat<axis = 0>(x, x)  q = QuantizeLinear(c, s, z)  d = DequantizeLinear(q, s, z)  "
        "y = QuantizeLinear(d, s)",
        np.tile(f32([1, -1]), (2, 3, 4, 2)),
        np.tile(np.uint8([2, 0]), (4, 3, 4, 2)),
        s=f32(0.5),
        z=np.uint8(100),
    ),
    "it fuses the weights of a normalisation": case(
        "(float[n, 2, 1] x) => (float[?, ?, ?] y)",
        "p = Pow(x, two)  m = ReduceMean<axes = [-1]>(p)  a = Add(e, m)  s = Sqrt(a)  r = Reciprocal(s)  "
        "t = Mul(x, r)  y = Mul(t, w)",
        f32([[[4], [-4]]]),
        f32([[[4, 8], [-4, -8]]]),
        14,
        two=f32(2),
        e=f32(9),
        w=f32([[[5, 10]]]),
    ),
    "it folds a factor into a convolution": case(
        "(float[3, 3, 3] x) => (float[3, 3, 3] y)",
        "m = Mul(k, x)  y = Conv<pads = [1, 1]>(m, w)",
        np.ones((3, 3, 3), f32),
        np.full((3, 3, 3), [9, 21, 18], f32),
        k=f32([[[1, 2, 4]]]),
        w=np.ones((3, 3, 3), f32),
    ),
    "it fuses a value for each channel": case(
        "(float[4, 3, 5] x) => (float[4, 3, 1] y)",
        "m = GlobalAveragePool(x)  y = Mul(m, k)",
        SIGNALS,
        SIGNALS.mean(2, keepdims=True) * f32([[2], [3], [5]]),
        k=f32([[2], [3], [5]]),
    ),
    "it fuses the division": case(
        "(float[n] x) => (int64 y)", "s = Size(x)  y = Div(s, k)", np.zeros(5, f32), np.array(1, i64), k=i64(3)
    ),
    "it crashes on fusing a normalisation": case(
        "(float[1, 2, 2] x, float[2, 1] z) => (float[1, 2, 2] y)",
        "g = GroupNormalization<num_groups = 2, epsilon = 3.0>(x, s, b)  y = Sub(g, z)",
        {"x": f32([[[-1, 1], [1, -1]]]), "z": f32([[1], [2]])},
        f32([[[-1, 1], [1, -3]]]),
        21,
        s=f32([2, 4]),
        b=f32([1, 1]),
    ),
    "it mixes up shared weights": case(
        "(float[2, 6] x) => (float[2, 6] y)",
        "a = MatMul(x, w)  y = Gemm<transB = 1>(a, w)",
        SQUARE[:2],
        SQUARE[:2] @ SQUARE @ SQUARE.T,
        w=SQUARE,
    ),
    "it fuses a row": [
        case(
            "(float[a, b] x, float[c, d] z) => (float[?, ?] y)",
            "y = Gemm(x, z, k)",
            {"x": ROWS, "z": ROWS},
            ROWS @ ROWS + f32([1, 2]),
            k=f32([1, 2]),
        ),
        case(
            "(float[a, b] x, float[c, d] z) => (float[?, ?] y)",
            "m = MatMul(x, z)  y = Mul(m, k)",
            {"x": ROWS, "z": ROWS},
            ROWS @ ROWS * f32([3, 2]),
            k=f32([3, 2]),
        ),
    ],
    "in a fused kernel it overwrites": [
        case(
            "(float[2] x) => (float[2] y)",
            "a = Abs(x)  n = IsNaN(a)  y = Where(n, k, a)",
            f32([-3, np.nan]),
            f32([3, 1]),
            k=f32(1),
        ),
        case(
            "(float[3] x) => (float[3] y)",
            "a = Neg(x)  n = IsInf<detect_negative = 0>(a)  y = Where(n, k, a)",
            f32([-3, np.inf, -np.inf]),
            f32([3, -np.inf, 1]),
            k=f32(1),
        ),
    ],
    "it cancels a Gather": case(
        "(float[n, m] x) => (float[2, n, m] y)",
        "u = Unsqueeze(x, a)  y = Gather(u, i)",
        ROWS,
        f32([ROWS, ROWS]),
        a=i64([0]),
        i=i64([0, 0]),
    ),
    "it drops the Cast": case(
        "(float[2] x) => (int64[1, ?] y)", "t = Cast<to = 6>(x)  y = NonZero(t)", f32([0.5, 2]), i64([[1]])
    ),
    "it moves an Abs": case(
        "(float[1] x, float[1] z) => (float[2] a, float[2] y)",
        "c = Concat<axis = 0>(x, z)  a = Abs(c)  y = Neg(c)",
        {"x": f32([-1]), "z": f32([2])},
        [f32([1, 2]), f32([1, -2])],
    ),
    "it clips dequantised": case(
        "(float[a, b, 2] x) => (float[a, b, 2] y)",
        "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = Clip(d, low, high)",
        f32([[[3, 0.5]]]),
        f32([[[1.04, 0.5]]]),
        s=f32(0.1),
        z=np.uint8(0),
        low=f32(0),
        high=f32(1.04),
    ),
    "it can lose the zero point": case(
        "(float[1, 1, 1] x) => (float[1, 1, 1] y)",
        "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  "
        "y = AveragePool<kernel_shape = [3], pads = [1, 1], count_include_pad = 1>(d)",
        f32([[[3]]]),
        f32([[[1]]]),
        s=f32(0.25),
        z=np.uint8(100),
    ),
    "it merges a Clip": case(
        "(float[2, 2] x) => (float[2, 2] y)",
        "m = MatMul(x, x)  c = Clip(m, low, high)  q = QuantizeLinear(c, s, z)  y = DequantizeLinear(q, s, z)",
        -ROWS * f32([1, -1]),
        np.full((2, 2), 127 / 64, f32),
        low=f32(3),
        high=f32(6),
        s=f32(1 / 64),
        z=np.int8(0),
    ),
    "it moves a reduction": case(
        "(float[2, 2] x) => (float[2, 1] y)",
        "u = Unsqueeze(x, a)  y = ReduceSum<keepdims = 0>(u, b)",
        ROWS,
        f32([[2], [6]]),
        a=i64([2]),
        b=i64([-2]),
    ),
    "it fuses the quantising": case(
        "(float[2, 3, 9, 4] x) => (uint8[2, 3, 1, 1] y)",
        "m = GlobalMaxPool(x)  y = QuantizeLinear(m, s)",
        np.full((2, 3, 9, 4), 8.4, f32),
        np.full((2, 3, 1, 1), 17, np.uint8),
        s=f32(0.5),
    ),
    "it drops an Expand": case(
        "(float[n, m] x) => (float[1, ?, 2] y)",
        "r = Reshape(x, s)  y = Expand(r, ones)",
        ROWS,
        ROWS[None],
        s=i64([0, 2]),
        ones=i64([1, 1, 1]),
    ),
    "it folds a factor": [
        case(
            "(float[2, 2] x) => (float[2] y)",
            "m = MatMul(x, v)  y = Mul(m, k)",
            ROWS,
            f32([3, 90]),
            v=f32([1, 2]),
            k=f32([1, 10]),
        ),
        case(
            "(float[?, ?, ?] x) => (float[?, ?] y)",
            "m = MatMul(x, v)  s = Add(m, b)  y = Mul(s, k)",
            ROWS[None],
            f32([[40, 110]]),
            v=f32([1, 2]),
            b=f32([1, 2]),
            k=f32([10]),
        ),
    ],
    "it fuses a normalisation": case(
        "(float[2, 2] x) => (float[2, 2] y)",
        "s = Pow(x, two)  m = ReduceMean<axes = [-1], keepdims = 0>(s)  e = Add(m, eps)  d = Sqrt(e)  n = Div(x, d)  "
        "y = Mul(n, w)",
        ROWS,
        ROWS / f32([1, 3]) * f32([1, 2]),
        17,
        two=f32(2),
        eps=f32(1e-7),
        w=f32([1, 2]),
    ),
    "it folds a Pad": case(
        "(float[n, c, w] x) => (float[?, ?, ?] y)",
        't = Pad(x, p)  y = Conv<auto_pad = "SAME_UPPER">(t, k)',
        f32([[[1, 2, 3]]]),
        f32([[[1, 3, 6, 5, 3]]]),
        p=i64([0, 0, 1, 0, 0, 1]),
        k=f32([[[1, 1, 1]]]),
    ),
    "it fuses a spelt-out PRelu": case(
        "(float[1, 2, 2] x) => (float[1, 2, 2] y)",
        "p = Relu(x)  n = Neg(x)  q = Relu(n)  m = Mul(q, s)  y = Sub(p, m)",
        -np.ones((1, 2, 2), f32),
        f32([[[-0.1, -0.5]] * 2]),
        s=f32([0.1, 0.5]),
    ),
    "it fuses a stored value": case(
        "(float[n] x) => (float[1, n] y)",
        "t = Max(x, a)  y = Min(t, b)",
        f32([-1, 9]),
        f32([[0, 7]]),
        a=f32(0),
        b=f32([[7]]),
    ),
    "it fuses a rotary embedding": case(
        "(float[1, 1, 1, 4] x) => (float[1, 1, 1, 4] y)",
        "a = Slice(x, zero, one, last)  b = Slice(x, one, end, last)  n = Neg(b)  r = Concat<axis = -1>(n, a)  "
        "p = Mul(x, c)  q = Mul(r, c)  y = Add(p, q)",
        f32([[[[1, 2, 4, 8]]]]),
        f32([[[[-2, -4, -8, 18]]]]),
        zero=i64([0]),
        one=i64([1]),
        last=i64([-1]),
        end=i64([2**63 - 1]),
        c=np.full((1, 1, 1, 4), 2, f32),
    ),
}
