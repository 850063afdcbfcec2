"""The reference's operators, on what ONNX's own cases leave out. Every answer is worked by hand from the spec."""

import math

import numpy as np
import onnx
import pytest

import support
import ultra_infer as ui
from ultra_infer.conformance.operators.cases import load_cases
from ultra_infer.conformance.operators.verdict import run_case

f32, i64, i32, u8, i8 = np.float32, np.int64, np.int32, np.uint8, np.int8


def zeros(*shape):
    return np.zeros(shape, f32)


def ones(*shape):
    return np.ones(shape, f32)


def run(node, opset, **inputs):
    """Run `y, z = Op(x)`, whose outputs get the types that ONNX infers."""
    model = support.model(f"g () => () {{ {node} }}", opset)
    for name, value in inputs.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, [None] * value.ndim))
    inferred = {info.name: info for info in onnx.shape_inference.infer_shapes(model).graph.value_info}
    for name in filter(None, model.graph.node[-1].output):
        model.graph.output.append(inferred[name])
    return support.infer(model, "reference", {name: np.asarray(value) for name, value in inputs.items()}, verify="off")


def check(node, opset, expected, **inputs):
    outputs = run(node, opset, **inputs)
    for actual, wanted in zip(outputs, expected if isinstance(expected, list) else [expected], strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual, wanted, rtol=1e-6, atol=1e-7)
        else:
            np.testing.assert_array_equal(actual, wanted)


def has_only_tensors(graph):
    return all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output))


def test_all_of_onnxs_cases_on_tensors_are_right_but_for_float16_rounding():
    # This case expects the rounding of a Softmax in float16 steps, which is further from the exact answer.
    excused = "attention_4d_causal_fp16_expanded"
    option = ui.RuntimeOption(backend="reference", verify="off")
    results = [
        run_case(case, option)
        for case in load_cases()
        if has_only_tensors(onnx.load_from_string(case.model).graph) and case.name != excused
    ]
    assert len(results) > 1500
    assert [f"{r.case}: {r.detail}" for r in results if r.outcome != "right"] == []


@pytest.mark.parametrize(
    ("operator", "opset", "expected"),
    [
        ("Softmax", 12, zeros(1, 2, 2) + 0.25),
        ("Softmax", 13, zeros(1, 2, 2) + 0.5),
        ("LogSoftmax", 12, zeros(1, 2, 2) + math.log(0.25)),
        ("Hardmax", 12, f32([[[1, 0], [0, 0]]])),
        ("Hardmax", 13, f32([[[1, 0], [1, 0]]])),
    ],
)
def test_the_softmax_family_took_all_trailing_axes_before_opset_13(operator, opset, expected):
    check(f"y = {operator}(x)", opset, expected, x=zeros(1, 2, 2))


@pytest.mark.parametrize("opset", [7, 9, 13, 15])
def test_batch_normalization_with_one_output_uses_the_stored_statistics(opset):
    node = "y = BatchNormalization<epsilon = 0.0>(x, scale, bias, mean, variance)"
    parameters = {"scale": f32([3]), "bias": f32([10]), "mean": f32([1]), "variance": f32([4])}
    check(node, opset, f32([[10], [16]]), x=f32([[1], [5]]), **parameters)


def test_a_norm_neither_overflows_nor_cancels():
    check("y = ReduceL2<keepdims = 0>(x)", 18, f32(5e30), x=f32([3e30, 4e30]))
    check("y = LpNormalization(x)", 18, f32([[0.6, 0.8], [0, 0]]), x=f32([[3e-30, 4e-30], [0, 0]]))
    check("y = MeanVarianceNormalization<axes = [0]>(x)", 13, f32([-1, 1]), x=f32([1e6, 1e6 + 2]))


class TestRecurrent:
    """With weights of one and Relu, an RNN's state is the running sum of its inputs."""

    X = f32([[[1], [10]], [[2], [20]], [[4], [40]]])

    def test_each_direction_stops_at_a_sequences_length(self):
        node = 'y, h = RNN<hidden_size = 1, direction = "bidirectional", activations = ["Relu", "Relu"]>(x, w, w, , n)'
        by_direction = f32([[[1, 10], [3, 30], [7, 0]], [[7, 30], [6, 20], [4, 0]]])
        expected = [by_direction.swapaxes(0, 1)[..., None], f32([[[7], [30]], [[7], [30]]])]
        check(node, 14, expected, x=self.X, w=ones(2, 1, 1), n=i32([3, 2]))

    def test_layout_puts_the_batch_first(self):
        node = 'y, h = RNN<hidden_size = 1, layout = 1, activations = ["Relu"]>(x, w, w, , , first)'
        expected = [f32([[101, 103, 107], [210, 230, 270]])[..., None, None], f32([[[107]], [[270]]])]
        check(node, 14, expected, x=self.X.swapaxes(0, 1), w=ones(1, 1, 1), first=f32([[[100]], [[200]]]))

    def test_clip_bounds_the_input_of_the_activation(self):
        node = '"", h = RNN<hidden_size = 1, clip = 8.0, activations = ["Relu"]>(x, w, w)'
        check(node, 14, f32([[[7], [8]]]), x=self.X, w=ones(1, 1, 1))

    @pytest.mark.parametrize(("linear_before_reset", "recurrent_part"), [(0, 0.5 * 4 + 1), (1, 0.5 * (4 + 1))])
    def test_gru_gives_parameters_only_to_activations_that_take_them(self, linear_before_reset, recurrent_part):
        node = f""""", h = GRU<hidden_size = 1, linear_before_reset = {linear_before_reset}, activations = ["Sigmoid",
            "Affine"], activation_alpha = [2.0], activation_beta = [3.0]>(x, w, w, b, , first)"""
        candidate = 2 * (1 + recurrent_part) + 3
        inputs = {"w": f32([[[0], [0], [1]]]), "b": f32([[0, 0, 0, 0, 0, 1]]), "first": f32([[[4]]])}
        check(node, 14, f32([[[0.5 * candidate + 0.5 * 4]]]), x=ones(1, 1, 1), **inputs)

    @pytest.mark.parametrize(("input_forget", "memory"), [(0, 3 * 8 + 0.25 * 4), (1, 0.75 * 8 + 0.25 * 4)])
    def test_lstm_can_couple_its_gates(self, input_forget, memory):
        node = f""""", h, c = LSTM<hidden_size = 1, input_forget = {input_forget},
            activations = ["Relu", "Relu", "Relu"]>(x, w, w, , , , first)"""
        inputs = {"x": ones(1, 1, 1), "w": f32([[[0.25], [2], [3], [4]]]), "first": f32([[[8]]])}
        check(node, 14, [f32([[[2 * memory]]]), f32([[[memory]]])], **inputs)


ROW = f32([[[1, 2, 3, 4, 5]]])


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("MaxPool<kernel_shape = [2], pads = [1, 0], strides = [2]>", [1, 3, 5]),
        ("MaxPool<kernel_shape = [2], strides = [2], ceil_mode = 1>", [2, 4, 5]),
        ("MaxPool<kernel_shape = [2], strides = [3], pads = [1, 1], ceil_mode = 1>", [1, 4]),
        ('MaxPool<kernel_shape = [2], dilations = [3], auto_pad = "SAME_LOWER">', [2, 3, 4, 5, 3]),
        ("AveragePool<kernel_shape = [4], strides = [3], ceil_mode = 1, count_include_pad = 1>", [2.5, 4.5]),
        ("AveragePool<kernel_shape = [2], strides = [2], pads = [1, 0], count_include_pad = 1>", [0.5, 2.5, 4.5]),
        ("AveragePool<kernel_shape = [3], strides = [4], ceil_mode = 1>", [2, 5]),
        ('AveragePool<kernel_shape = [1], strides = [5], auto_pad = "SAME_UPPER">', [1]),
        ("LpPool<kernel_shape = [2], strides = [2], ceil_mode = 1, p = 1>", [3, 7, 5]),
    ],
)
def test_a_pool_places_its_windows(node, expected):
    check(f"y = {node}(x)", 22, f32([[expected]]), x=ROW)


@pytest.mark.parametrize(("storage_order", "indices"), [(0, [1, 2, 9, 10]), (1, [2, 4, 7, 9])])
def test_max_pool_indices_count_channels_and_not_padding(storage_order, indices):
    x = i8([[[[-128, 5, 6], [-128, 5, 6]], [[0, 0, 0], [8, 7, 7]]]])
    node = f"y, i = MaxPool<kernel_shape = [2, 2], storage_order = {storage_order}>(x)"
    check(node, 12, [i8([[[[5, 6]], [[8, 7]]]]), i64(indices).reshape(1, 2, 1, 2)], x=x)
    check("y, i = MaxPool<kernel_shape = [2], pads = [1, 0]>(x)", 12, [i8([[[-128]]]), i64([[[0]]])], x=i8([[[-128]]]))


@pytest.mark.parametrize(("opset", "expected"), [(10, 2.0), (16, 1.5)])
def test_roi_align_shifts_by_half_a_pixel_only_from_opset_16(opset, expected):
    ramp = np.tile(np.arange(4, dtype=f32), (1, 1, 4, 1))
    inputs = {"x": ramp, "boxes": f32([[1, 1, 3, 3]]), "images": i64([0])}
    check("y = RoiAlign(x, boxes, images)", opset, f32([[[[expected]]]]), **inputs)


def test_a_large_convolution_is_the_same_in_every_band_of_rows():
    rows = np.arange(700, dtype=f32)[:, None] + zeros(1, 1, 1, 700)
    check("y = Conv(x, w)", 17, 9 * rows[:, :, 1:-1, 1:-1], x=rows, w=ones(1, 1, 3, 3))


def answer(node, opset, expected, **inputs):
    return node, opset, expected, inputs


ANSWERS = {
    "conv_transpose_to_a_shape": answer(
        "y = ConvTranspose<strides = [2], output_shape = [3]>(x, w)",
        18,
        f32([[[10, 2, 20]]]),
        x=f32([[[1, 2]]]),
        w=f32([[[1, 10]]]),
    ),
    "conv_transpose_in_groups": answer(
        "y = ConvTranspose<group = 2>(x, w, b)",
        18,
        f32([[[3], [4], [16], [22]]]),
        x=f32([[[1], [2]]]),
        w=f32([[[2], [3]], [[7], [10]]]),
        b=f32([1, 1, 2, 2]),
    ),
    "col2im_with_pads": answer(
        "y = Col2Im<pads = [0, 1, 0, 0]>(x, image, block)",
        18,
        f32([[[[12, 20]]]]),
        x=f32([[[1, 2], [10, 20]]]),
        image=i64([1, 2]),
        block=i64([1, 2]),
    ),
    "max_roi_pool": answer(
        "y = MaxRoiPool<pooled_shape = [1, 2]>(x, box)", 18, f32([[[[3, 4]]]]), x=ROW[None], box=f32([[0, 1, 0, 3, 0]])
    ),
    "nearest_at_a_tie": answer(
        'sizes = Constant<value_ints = [6]>() y = Resize<nearest_mode = "round_prefer_ceil">(x, , , sizes)',
        18,
        f32([1, 5, 8, 11, 15, 18]),
        x=np.arange(20, dtype=f32),
    ),
    "resize_of_opset_10": answer("y = Resize(x, s)", 10, f32([1, 3]), x=f32([1, 2, 3, 4]), s=f32([0.6])),
    "nearest_keeps_large_integers": answer(
        "y = Resize(x, , s)", 18, i64([2**60 + 1] * 2), x=i64([2**60 + 1]), s=f32([2])
    ),
    "slice_back_from_before_the_start": answer(
        "y = Slice(x, start, end, axis, step)",
        13,
        f32([1]),
        x=f32([1, 2]),
        start=i64([-9]),
        end=i64([-9]),
        axis=i64([0]),
        step=i64([-1]),
    ),
    "unsorted_unsqueeze": answer("y = Unsqueeze<axes = [2, 0]>(x)", 11, zeros(1, 3, 1), x=zeros(3)),
    "negative_squeeze": answer("y = Squeeze<axes = [-3, -1]>(x)", 11, zeros(3), x=zeros(1, 3, 1)),
    "empty_flatten": answer("y = Flatten(x)", 13, zeros(0, 6), x=zeros(0, 2, 3)),
    "empty_softmax": answer("y = Softmax(x)", 11, zeros(2, 0), x=zeros(2, 0)),
    "empty_einsum": answer(
        'y = Einsum<equation = "...ij,kj->...ki">(a, b)', 18, zeros(4, 1), a=zeros(1, 0), b=zeros(4, 0)
    ),
    "top_none": answer("y, i = TopK(x, k)", 11, [zeros(0), i64([])], x=f32([1]), k=i64([0])),
    "top_ties": answer("y, i = TopK(x, k)", 11, [u8([9, 9, 0]), i64([1, 3, 0])], x=u8([0, 9, 0, 9]), k=i64([3])),
    "reflect_more_than_once": answer(
        'y = Pad<mode = "reflect">(x, p)', 13, f32([2, 1, 2, 1, 2]), x=f32([1, 2]), p=i64([3, 0])
    ),
    "pad_and_crop": answer("y = Pad(x, p)", 13, f32([2, 0, 0]), x=f32([1, 2]), p=i64([-1, 2])),
    "reduce_no_axes": answer("y = ReduceL1<noop_with_empty_axes = 1>(x)", 18, f32([1, 2]), x=f32([-1, 2])),
    "integer_mean": answer("y = ReduceMean(x)", 18, i32([-(2**31) + 1]), x=i32([-(2**31), -(2**31) + 1])),
    "integer_division": answer("y = Div(a, b)", 14, i64([-3, -(2**63)]), a=i64([-11, -(2**63)]), b=i64([3, -1])),
    "negative_powers": answer("y = Pow(a, b)", 15, i64([0, -1, 1]), a=i64([2, -1, -1]), b=i64([-1, -3, -2])),
    "clip_to_the_types_limit": answer(
        "y = Clip(x, low)", 13, f32([0, np.finfo(f32).max]), x=f32([-1, np.inf]), low=f32(0)
    ),
    "softsign_of_a_scalar": answer("y = Softsign(x)", 13, f32(0.75), x=f32(3)),
    "quantise_saturates": answer(
        "y = QuantizeLinear(x, s, z)", 10, i8([127, -128, 3]), x=f32([1e20, -np.inf, 2.5]), s=f32(1), z=i8(1)
    ),
    "dequantise_in_opset_10": answer("y = DequantizeLinear(x, s, z)", 10, f32([-64]), x=u8([0]), s=f32(0.5), z=u8(128)),
    "zero_point_per_row": answer(
        "y = MatMulInteger(a, b, z)", 10, i32([[1], [-13]]), a=u8([[1, 2], [3, 4]]), b=u8([[1], [1]]), z=u8([1, 10])
    ),
    "insert_at_the_end": answer(
        "s = SequenceConstruct(a) t = SequenceInsert(s, b, at) y = ConcatFromSequence<axis = 0>(t)",
        13,
        f32([1, 2]),
        a=f32([1]),
        b=f32([2]),
        at=i64(1),
    ),
    "empty_optional": answer(
        "o = Optional<type = float[1]>() y = OptionalHasElement(o)", 18, np.array(False), x=f32(0)
    ),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_an_operator_follows_the_spec(name):
    node, opset, expected, inputs = ANSWERS[name]
    check(node, opset, expected, **inputs)


@pytest.mark.parametrize(
    ("node", "inputs", "message"),
    [
        ("y = Gather(x, i)", {"x": zeros(3), "i": i64([3])}, "index 3 is out of range"),
        ("y = Gather(x, i)", {"x": zeros(3, 0), "i": i64([-4])}, "index -4 is out of range"),
        ("y = GatherElements(x, i)", {"x": zeros(2, 2), "i": i64([[2]])}, "index 2 is out of range"),
        ("y = GatherND(x, i)", {"x": zeros(2, 2), "i": i64([[0, 2]])}, "index 2 is out of range"),
        ("y = ScatterND(x, i, u)", {"x": zeros(2), "i": i64([[2]]), "u": zeros(1)}, "index 2 is out of range"),
        ("y = Div(x, z)", {"x": i64([1]), "z": i64([0])}, "divided by zero"),
        ("y, z = Split(x, s)", {"x": zeros(3), "s": i64([1, 1])}, "cannot be split"),
        ("y, i = TopK(x, k)", {"x": zeros(3), "k": i64([4])}, "k is 4"),
        ("y = Reshape(x, s)", {"x": zeros(4), "s": i64([-2, 2])}, "not a shape"),
        ("y = RNN<hidden_size = 1>(x, x, x, , n)", {"x": ones(1, 1, 1), "n": i32([2])}, "sequence_lens"),
    ],
)
def test_bad_input_is_an_error_that_names_the_node(node, inputs, message):
    with pytest.raises(ui.UltraInferError, match=f"node 'y.*{message}"):
        run(node, 17, **inputs)
