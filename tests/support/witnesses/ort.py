"""The witnesses of ONNX Runtime's defects."""

import numpy as np

from support.witnesses import witness_from

NOT_NEEDED_HERE = ()

f32, i64 = np.float32, np.int64
MATRIX = f32([[1, 2], [4, 8]])
ONES = np.ones((1, 1, 2), f32)


def standardised(x, axes=-1):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + f32(1e-5))


def spelt_out_norm(expected, centring="d = Identity(x)", keepdims=1, shape="2, 2", two=2):
    text = f"""g (float[2, 2] x) => (float[{shape}] y) {{
        {centring}  s = Pow(d, two)  v = ReduceMean<axes = [-1], keepdims = {keepdims}>(s)  e = Add(v, epsilon)
        r = Sqrt(e)  n = Div(d, r)  m = Mul(n, w)  y = Add(m, b) }}"""
    stored = {"two": f32(two), "epsilon": f32(1e-5), "w": f32([1, 1]), "b": f32([0, 0])}
    return witness_from(text, MATRIX, expected, rtol=1e-4, **stored)


def norm_of_a_sum(axis, scale):
    x = f32([[[1, 2], [4, 8]]])
    text = f"""g (float[1, 2, 2] x) => (float[1, 2, 2] y) {{
        n = Neg(x)  t = Mul(x, x)  a = Add(n, t)  y = LayerNormalization<axis = {axis}>(a, w) }}"""
    return witness_from(text, x, standardised(x * x - x, tuple(range(axis, 3))), rtol=1e-4, w=f32(scale))


def quantised_gemm(bias_nodes, bias):
    """The product is 4 * 6, in steps of 4. The bias and the result have steps of 1."""
    text = f"""g (uint8[1, 1] x) => (uint8[1, 1] y) {{ d = DequantizeLinear(x, s, z)  v = DequantizeLinear(w, s, z)
        {bias_nodes}  p = Gemm(d, v, c)  y = QuantizeLinear(p, t, z) }}"""
    stored = {"w": np.uint8([[3]]), "b": bias, "s": f32(2), "t": f32(1), "z": np.uint8(0)}
    return witness_from(text, np.uint8([[2]]), np.uint8([24 + bias]), **stored)


def backwards_slice(kind):
    text = f"g (float[3] x, {kind}[1] end) => (float[?] y) {{ y = Slice(x, last, end, axis, last) }}"
    inputs = {"x": f32([1, 2, 3]), "end": np.array([np.iinfo(kind).max], kind)}
    return witness_from(text, inputs, f32([]), last=np.array([-1], kind), axis=np.array([0], kind))


def division_by_minus_one(kind):
    lowest = np.iinfo(kind).min
    inputs = {"x": np.array([7, -7, lowest], kind), "z": np.array([-1, 2, -1], kind)}
    text = f"g ({kind}[3] x, {kind}[3] z) => ({kind}[3] y) {{ y = Div(x, z) }}"
    return witness_from(text, inputs, np.array([-7, -3, lowest], kind))


def empty_einsum(first, second):
    text = """g (float[?, ?, ?] x, float[?, ?, ?] z) => (float[?, ?, ?] y) {
        y = Einsum<equation = "bij,bkj->bki">(x, z) }"""
    inputs = {"x": np.ones(first, f32), "z": np.ones(second, f32)}
    return witness_from(text, inputs, np.einsum("bij,bkj->bki", *inputs.values()))


def single_causal_query(mask):
    """All scores are equal, so the result is the mean of the values that the query sees: the past, and one more."""
    text = f"""g (float[1, 1, 1, 1] x) => (float[1, 1, 1, 1] y, float[1, 1, 3, 1] k, float[1, 1, 3, 1] v) {{
        y, k, v = Attention<is_causal = 1>(x, new, new, {mask}, past, past) }}"""
    new, past = f32([[[[3], [50]]]]), f32([[[[1]]]])
    present = np.concatenate([past, new], 2)
    return witness_from(text, 0 * past, [2 * past, present, present], 23, new=new, past=past, m=np.zeros((1, 3), f32))


WITNESSES = {
    "it slices backwards": [backwards_slice("int32"), backwards_slice("int64")],
    "it lets a single query": [single_causal_query('""'), single_causal_query("m")],
    "it keeps a running sum": witness_from(
        "g (float[1, 4, 1, 1] x) => (float[1, 4, 1, 1] y) { y = LRN<size = 3, alpha = 3.0, beta = 0.5>(x) }",
        f32([1e6, 0, 2, 2]).reshape(1, 4, 1, 1),
        f32([1, 0, 2 / 3, 2 / 3]).reshape(1, 4, 1, 1),
        opset=9,
        rtol=1e-5,
    ),
    "it gives NaN where all": witness_from(
        "g (float[2, 2] x) => (float[2, 2] y) { y = MeanVarianceNormalization<axes = [1]>(x) }",
        f32([[5, 5], [1, 3]]),
        f32([[0, 0], [-1, 1]]),
    ),
    "its sigmoid loses": witness_from(
        "g (float[2] x) => (float[2] y) { s = Sigmoid(x)  y = Log(s) }", f32([-40, 0]), f32([-40, np.log(0.5)])
    ),
    "it crashes on dividing": [division_by_minus_one("int32"), division_by_minus_one("int64")],
    "it crashes on transposing": [empty_einsum((2, 3, 0), (2, 4, 0)), empty_einsum((0, 3, 2), (0, 4, 2))],
    "its pooling in a blocked": witness_from(
        "g (float[1, 16, h, 4] x) => (float[1, 16, ?, 3] y) { y = MaxPool<kernel_shape = [2, 2]>(x) }",
        np.ones((1, 16, 1, 4), f32),
        np.ones((1, 16, 0, 3), f32),
    ),
    "its integer kernels take the scales": witness_from(
        """g (uint8[1, 2] x) => (float[1, 2] y) {
            d = DequantizeLinear(x, s, z)  v = DequantizeLinear<axis = 0>(w, by_row, zeros)  y = MatMul(d, v) }""",
        np.uint8([[2, 4]]),
        f32([[2 * 1 + 4 * 30, 2 * 2 + 4 * 40]]),
        w=np.int8([[1, 2], [3, 4]]),
        by_row=f32([1, 10]),
        zeros=np.int8([0, 0]),
        s=f32(1),
        z=np.uint8(0),
    ),
    "its optimiser quantises weights": witness_from(
        """g (uint8[1, 1, 1] x) => (uint8[1, 2, 1] y) {
            d = DequantizeLinear(x, s, z)  p = Conv(d, w)  y = QuantizeLinear(p, s, z) }""",
        np.uint8([[[100]]]),
        np.uint8([[[255], [30]]]),
        w=f32([[[100]], [[0.3]]]),
        s=f32(1),
        z=np.uint8(0),
    ),
    "its integer kernels give the bias": [
        quantised_gemm("c = Identity(b)", f32([1])),
        quantised_gemm("c = DequantizeLinear(b, t)", np.int32([5])),
    ],
    "its integer softmax": witness_from(
        """g (uint8[1, 1] x) => (uint8[1, 1] y) {
            d = DequantizeLinear(x, s, z)  p = Softmax(d)  y = QuantizeLinear(p, s, z) }""",
        np.uint8([[7]]),
        np.uint8([[77]]),
        s=f32(0.013),
        z=np.uint8(0),
    ),
    "its optimiser merges two roundings": witness_from(
        """g (float[2] x) => (float[2] y) { p = QuantizeLinear(x, s, z)  a = DequantizeLinear(p, s, z)
            q = QuantizeLinear(a, t, z)  b = DequantizeLinear(q, t, z)  y = Abs(b) }""",
        f32([1.25, 2.75]),
        f32([1, 3]),
        s=f32(1),
        t=f32(0.125),
        z=np.uint8(0),
    ),
    "its optimiser fuses an integer product": witness_from(
        """g (uint8[2, 2] x, float a) => (float[2, 2, 2] y) {
            p = MatMulInteger(x, w)  f = Cast<to = 1>(p)  s = Mul(a, b)  y = Mul(f, s) }""",
        {"x": np.ones((2, 2), "uint8"), "a": np.array(1, f32)},
        f32([[[2, 2]] * 2, [[6, 6]] * 2]),
        w=np.ones((2, 2), "uint8"),
        b=f32([[[1]], [[3]]]),
    ),
    "its optimiser takes what only resembles": [
        spelt_out_norm(MATRIX / np.sqrt((MATRIX**2).mean(-1)), keepdims=0),
        spelt_out_norm((MATRIX / np.sqrt((MATRIX**2).mean(-1, keepdims=True)))[None], two=[[[2]]], shape="1, 2, 2"),
        spelt_out_norm(
            (MATRIX - MATRIX.mean(-1, keepdims=True)) / MATRIX.std(-1),
            centring="u = ReduceMean<axes = [-1]>(x)  d = Sub(x, u)",
            keepdims=0,
        ),
    ],
    "its optimiser fuses an Add": [norm_of_a_sum(1, [1, 1]), norm_of_a_sum(2, [1])],
    "its optimiser drops a Transpose": witness_from(
        "g (float[2, 2] x) => (float[2] y) { t = Transpose(x)  y = MatMul(t, v) }", MATRIX, f32([4, 8]), v=f32([0, 1])
    ),
    "its optimiser turns (1 / x)": witness_from(
        "g (int32[2] x, int32[2] z) => (int32[2] y) { r = Div(one, x)  y = Mul(r, z) }",
        {"x": np.int32([1, 2]), "z": np.int32([6, 6])},
        np.int32([6, 0]),
        one=np.int32(1),
    ),
    "its optimiser drops an Expand": witness_from(
        "g (float[1, 1, 2] x) => (float[?, ?, ?] y) { n = Neg(x)  e = Expand(n, s)  y = Abs(e) }",
        ONES,
        ONES[:, :0],
        s=i64([0, 1]),
    ),
    "its optimiser takes a Gather": witness_from(
        "g (float[3] x, int64 n) => (float[?] y) { r = Range(start, n, step)  y = Gather(x, r) }",
        {"x": f32([1, 2, 3]), "n": np.array(2, i64)},
        f32([3, 1, 2]),
        start=i64(-1),
        step=i64(1),
    ),
    "its optimiser overlooks the axes": witness_from(
        "g (float[2, 2] x) => (float[?, ?] y) { t = Transpose<perm = [1, 0]>(x)  p = Pad(t, pads, , axes) "
        "y = Transpose<perm = [1, 0]>(p) }",
        MATRIX,
        np.pad(MATRIX, [(0, 0), (1, 2)]),
        opset=18,
        pads=i64([1, 2]),
        axes=i64([0]),
    ),
    "its attention scores": "attention_4d_with_past_and_present_qk_matmul_bias_3d_mask_causal",
    "its float16 kernel": "attention_4d_causal_fp16",
    "its SAME padding": "averagepool_1d_dilations_same_upper",
    "its float32 transform": "dft",
}
