import cv2
import numpy as np
import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import support
import ultra_infer as ui
from ultra_infer.deploy.description import describe
from ultra_infer.media.preprocess import Preprocessor
from ultra_infer.media.resampling import resample, resize_bilinear, resize_in_fixed_point
from ultra_infer.media.steps import Step
from ultra_infer.sources.paddlex import InferenceConfig

CLASSIFY = """
PreProcess:
  transform_ops:
  - ResizeImage: {resize_short: 256}
  - CropImage: {size: 224}
  - NormalizeImage: {scale: 1.0/255.0, mean: [0.5, 0.5, 0.5], std: [0.25, 0.25, 0.25], order: '', channel_num: 3}
  - ToCHWImage: null
PostProcess:
  Topk: {topk: 2, label_list: [red, 007, blue]}
Hpi: {backend_configs: {tensorrt: {dynamic_shapes: {x: [[1, 3, 224, 224], [1, 3, 224, 224], [8, 3, 224, 224]]}}}}
"""
COLOURS = "g (float[n, 3, 224, 224] x) => (float[n, 3] y) { p = GlobalAveragePool(x)  y = Flatten(p) }"


@pytest.mark.parametrize("size", [(100, 77), (900, 640)])
@pytest.mark.parametrize(("method", "theirs"), [("bilinear", cv2.INTER_LINEAR), ("bicubic", cv2.INTER_CUBIC)])
def test_resizing_gives_opencvs_pixels(size, method, theirs):
    pixels = np.asarray(support.photo("chelsea"))
    assert (
        np.abs(resample(pixels, *size, method) - cv2.resize(pixels, size, interpolation=theirs).astype(int)).max() <= 1
    )


def test_a_paddlex_classifier_folder_loads_as_it_is(tmp_path):
    support.save(COLOURS, tmp_path / "inference.onnx")
    (tmp_path / "inference.yml").write_text(CLASSIFY)
    picture = support.photo("chelsea")
    expected = cv2.resize(np.asarray(picture), (385, 256))[16:240, 80:304].transpose(2, 0, 1) / 255 * 4 - 2
    with ui.load(tmp_path) as task:
        assert task.predict(picture).labels == ["red", "007"]
        np.testing.assert_allclose(task.graph_inputs(picture)["model"]["x"][0], expected, atol=4.01 / 255)
    assert InferenceConfig(tmp_path / "inference.yml").shapes("tensorrt")["x"][2] == [8, 3, 224, 224]
    (tmp_path / "inference.yml").write_text(CLASSIFY.replace("1.0/255.0", "len('ab')/255"))
    with pytest.raises(ui.ModelError, match="inference.yml"):
        ui.load(tmp_path)


def test_padding_after_normalising_is_with_zeros(tmp_path):
    steps = [{"type": "NormalizeImage"}, {"type": "PadStride", "stride": 32}, {"type": "Permute"}]
    (tmp_path / "inference.yml").write_text(yaml.safe_dump({"Preprocess": steps}))
    preprocess = Preprocessor([Step(**step) for step in InferenceConfig(tmp_path / "inference.yml").steps()])
    pixels, _ = preprocess(support.photo("chelsea"))
    assert pixels.shape == (3, 320, 480) and pixels[:, :300, :451].all()
    assert not pixels[:, 300:].any() and not pixels[:, :, 451:].any()


def test_hpi_config_is_understood_and_our_own_keys_win():
    config = {"cpu_num_threads": 3, "precision": "FP16", "dynamic_shapes": {"x": [[1], [2], [4]]}}
    settings = describe(
        "m.onnx", {"hpi_config": {"backend": "onnxruntime", "backend_config": config}, "threads": 1}
    ).settings
    assert (settings.backend, settings.precision, settings.threads, settings.shapes["x"].max) == (
        "ort",
        "fp16",
        1,
        (4,),
    )


def test_a_large_jpeg_is_decoded_smaller_with_nearly_the_same_scores(tmp_path):
    support.photo("astronaut").resize((4000, 3000)).save(path := tmp_path / "big.jpg", quality=90)
    with ui.load(support.RESNET) as quick, ui.load(support.RESNET, options={"reduce_jpeg": False}) as exact:
        ours, whole = quick.predict(path), exact.predict(path)
    assert ours.labels[0] == whole.labels[0] and 0 < abs(ours.scores[0] - whole.scores[0]) < 0.05


@given(st.tuples(st.integers(1, 90), st.integers(1, 90)), st.tuples(st.integers(1, 200), st.integers(1, 200)))
@example((90, 60), (30, 20))
@example((90, 60), (45, 30))
def test_a_bilinear_resize_has_each_byte_of_opencvs(size, new_size):
    import cv2

    pixels = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 4), np.uint8)
    expected = cv2.resize(pixels[..., :3], new_size)
    np.testing.assert_array_equal(resize_in_fixed_point(pixels, *new_size)[..., :3], expected)
    np.testing.assert_array_equal(resize_bilinear(Image.fromarray(pixels[..., :3]), *new_size), expected)
