"""Graphs of the kinds that some engine gets wrong. Every CPU backend must get each of them right."""

import numpy as np

from support.witnesses import witness_from

f32, i64 = np.float32, np.int64
GRID = f32([[1, 2, 4], [3, 5, 9], [2, 7, 8]])
ROW = f32([[[2, 4, 6, 8]]])


def standardised(x):
    return (x - x.mean()) / np.sqrt(x.var() + f32(1e-5))


def case(text, inputs, expected, opset=18, **stored):
    return witness_from(f"g {text}", inputs, expected, opset, rtol=1e-4, **stored)


CASES = {
    "stored values over a product, rounded": case(
        "(float[1, 3, 3] x) => (float[1, 3, 3] y) { m = MatMul(x, w)  q = Div(k, m)  y = Floor(q) }",
        GRID[None],
        np.floor(f32([10, 20, 30]) / (2 * GRID[None])),
        w=2 * np.eye(3, dtype=f32),
        k=f32([[[10, 20, 30]]]),
    ),
    "a normalisation of stored values, clipped at a given bound": case(
        """(float x) => (float[4, 4, 4] y) {
            g = GroupNormalization<num_groups = 4, epsilon = 3.0>(fixed, s, s)  y = Clip(g, x, highest) }""",
        np.array(1.5, f32),
        np.tile(f32([1.5, 2.5]), (4, 4, 2)),
        21,
        fixed=np.tile(f32([-1, 1]), (4, 4, 2)),
        s=f32([2, 2, 2, 2]),
        highest=f32(2.5),
    ),
    # On a CPU without VNNI, two rules repair these weights, one after the other.
    "quantised activations times large weights with a scale for each row": case(
        """(int8[2, 4] x) => (float[2, 5] y) {
            a = DequantizeLinear(x, half)  w = DequantizeLinear<axis = 0>(q, s)  y = MatMul(a, w) }""",
        np.full((2, 4), 2, np.int8),
        np.full((2, 5), 1500, f32),
        q=np.full((4, 5), 100, np.int8),
        s=f32([1, 2, 4, 8]),
        half=f32(0.5),
    ),
    "a split into unequal parts": case(
        "(float[n] x) => (float[?] a, float[?] b, float[?] c) { a, b, c = Split<num_outputs = 3>(x) }",
        f32([1, 2, 3, 4, 5]),
        [f32([1, 2]), f32([3, 4]), f32([5])],
    ),
    "a transposed matrix times a vector": case(
        "(float[3, 3] x) => (float[3] y) { t = Transpose(x)  y = MatMul(t, v) }", GRID, GRID[2], v=f32([0, 0, 1])
    ),
    "a norm whose mean drops its axis": case(
        """(float[3, 3] x) => (float[3, 3] y) { s = Pow(x, two)  m = ReduceMean<keepdims = 0>(s, last)
            e = Add(m, epsilon)  r = Sqrt(e)  n = Div(x, r)  y = Mul(n, w) }""",
        GRID,
        GRID / np.sqrt((GRID**2).mean(1)) * f32([3, 2, 1]),
        two=f32(2),
        last=i64([-1]),
        epsilon=f32(1e-6),
        w=f32([3, 2, 1]),
    ),
    "a sum normalised over two axes": case(
        """(float[1, 3, 3] x, float[1, 3, 3] z) => (float[1, 3, 3] y) {
            s = Add(x, z)  y = LayerNormalization<axis = -2>(s, w, b) }""",
        {"x": GRID[None], "z": GRID.T[None].copy()},
        standardised(GRID + GRID.T)[None],
        w=np.ones(3, f32),
        b=np.zeros(3, f32),
    ),
    "a leaky slope along the last axis, spelt out": case(
        """(float[1, 3, 3] x) => (float[1, 3, 3] y) {
            above = Relu(x)  n = Neg(x)  below = Relu(n)  leak = Mul(below, slope)  y = Sub(above, leak) }""",
        -GRID[None],
        -GRID[None] * f32([0.25, 0.5, 2]),
        slope=f32([0.25, 0.5, 2]),
    ),
    "a coarse rounding before a fine one": case(
        """(float[2] x) => (float[2] y) { p = QuantizeLinear(x, s, z)  a = DequantizeLinear(p, s, z)
            q = QuantizeLinear(a, t, z)  b = DequantizeLinear(q, t, z)  y = Abs(b) }""",
        f32([2.5, 7.5]),
        f32([2, 8]),
        s=f32(2),
        t=f32(0.125),
        z=np.uint8(0),
    ),
    "a Pad before SAME padding": case(
        '(float[n, c, l] x) => (float[?, ?, ?] y) { p = Pad(x, pads)  y = Conv<auto_pad = "SAME_LOWER">(p, w) }',
        ROW,
        f32([[[0, 2, 6, 12, 18, 14]]]),
        pads=i64([0, 0, 2, 0, 0, 0]),
        w=np.ones((1, 1, 3), f32),
    ),
    "the ceiling of a whole quotient": case(
        "(float[3] x) => (float[3] y) { q = Div(x, seven)  y = Ceil(q) }",
        f32([21, 49, 84]),
        f32([3, 7, 12]),
        seven=f32(7),
    ),
    "the remainder of a large float": case(
        "(float[1] x) => (float[1] y) { y = Mod<fmod = 1>(x, d) }", f32([2**31]), f32([2**31 % 11]), d=f32([11])
    ),
    "the direction of a tiny vector": case(
        "(float[1, 2] x) => (float[1, 2] y) { y = LpNormalization(x) }", f32([[5e-7, 12e-7]]), f32([[5 / 13, 12 / 13]])
    ),
    "the nearest element at a tie": case(
        """(float[1, 1, 1, 10] x) => (float[1, 1, 1, 3] y) {
            y = Resize<mode = "nearest", nearest_mode = "round_prefer_ceil">(x, , , sizes) }""",
        np.arange(10, dtype=f32).reshape(1, 1, 1, 10),
        f32([[[[1, 5, 8]]]]),
        sizes=i64([1, 1, 1, 3]),
    ),
    "a ConvTranspose cropped to its output_shape": case(
        "(float[n, c, l] x) => (float[?, ?, ?] y) { y = ConvTranspose<strides = [2], output_shape = [6]>(x, w) }",
        ROW,
        f32([[[-2, 4, -4, 6, -6, 8]]]),
        w=f32([[[1, -1]]]),
    ),
    "an RNN over sequences of several lengths": case(
        "(float[t, n, c] x) => (float[?, ?, ?] y) { all, y = RNN<hidden_size = 1>(x, w, r, , lengths) }",
        f32([[[0.1], [0.2]], [[0.3], [0.4]], [[0.5], [0.6]]]),
        np.tanh(f32([[[0.1], [0.6]]])),
        w=f32([[[1]]]),
        r=f32([[[0]]]),
        lengths=np.int32([1, 3]),
    ),
    "a backward slice that ends beyond its axis": case(
        "(float[1, 1, 4] x) => (float[1, 1, ?] y) { y = Slice(x, last, end, last, last) }",
        ROW,
        ROW[..., :0],
        last=i64([-1]),
        end=i64([np.iinfo(i64).max]),
    ),
    "a reduction over no axes": case(
        "(float[3, 3] x) => (float[3, 3] y) { y = ReduceSumSquare<noop_with_empty_axes = 1>(x) }", GRID, GRID**2
    ),
    "a concatenation of empty tensors": case(
        "(float[n, m] x) => (float[?, ?] y) { y = Concat<axis = 0>(c, x) }",
        np.zeros((3, 0), f32),
        np.zeros((5, 0), f32),
        c=np.zeros((2, 0), f32),
    ),
    "an Einsum that sums nothing": case(
        '(float[2, 0] x, float[3, 0] z) => (float[3, 2] y) { y = Einsum<equation = "ab,cb->ca">(x, z) }',
        {"x": np.zeros((2, 0), f32), "z": np.zeros((3, 0), f32)},
        np.zeros((3, 2), f32),
    ),
    "a Clip without bounds after a symmetric Resize": case(
        """(float[1, 1, 1, 4] x) => (float[1, 1, 1, 8] y) {
            r = Resize<coordinate_transformation_mode = "half_pixel_symmetric">(x, , , sizes)  y = Clip(r) }""",
        ROW[None],
        ROW[None].repeat(2, -1),
        opset=19,
        sizes=i64([1, 1, 1, 8]),
    ),
    "an old BatchNormalization": case(
        "(float[1, 1, 4] x) => (float[1, 1, 4] y) { y = BatchNormalization(x, one, one, four, four) }",
        ROW,
        (ROW - 4) / 2 + 1,
        opset=11,
        one=f32([1]),
        four=f32([4]),
    ),
    "an old Softmax, which flattens": case(
        "(float[1, 3, 3] x) => (float[1, 3, 3] y) { y = Softmax(x) }",
        GRID[None],
        np.exp(GRID[None]) / np.exp(GRID).sum(),
        opset=11,
    ),
}

MAY_REFUSE = {"openvino": ["a sum normalised over two axes"]}
"""OpenVINO does not broadcast the scale of a LayerNormalization."""

OVERFLOWING_DIVISION = case(
    "(int32[1] x, int32[1] z) => (int32[1] y) { y = Div(x, z) }",
    {"x": np.int32([-(2**31)]), "z": np.int32([-1])},
    np.int32([-(2**31)]),
)
"""ONNX leaves the result open, but the process must live."""
