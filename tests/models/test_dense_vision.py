"""Detection and segmentation beside transformers."""

import re

import numpy as np
import pytest

import support
import ultra_infer as ui
from support.pictures import DETR

pytestmark = pytest.mark.live

PHOTOS = ("chelsea", "astronaut", "coffee", "camera", "rocket")
FROM_TIMM = {
    r"model\.conv1": "model.embedder.embedder.convolution",
    r"model\.bn1": "model.embedder.embedder.normalization",
    r"layer(\d)\.(\d+)": lambda m: f"encoder.stages.{int(m[1]) - 1}.layers.{m[2]}",
    r"conv(\d)": lambda m: f"layer.{int(m[1]) - 1}.convolution",
    r"bn(\d)": lambda m: f"layer.{int(m[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


@pytest.fixture(scope="module")
def detected(tmp_path_factory):
    """timm needs torchvision, so transformers gets the same weights under its own ResNet's names."""
    import torch
    import transformers
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file, save_file

    weights, folder = load_file(hf_hub_download(DETR, "model.safetensors")), tmp_path_factory.mktemp("detr")
    for old, new in FROM_TIMM.items():
        weights = {re.sub(old, new, name): value for name, value in weights.items() if "num_batches" not in name}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    transformers.DetrConfig(backbone_config=backbone, num_labels=91).save_pretrained(folder)
    model, report = transformers.DetrForObjectDetection.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    processor, results = transformers.DetrImageProcessorPil.from_pretrained(DETR), []
    for photo in (support.photo(name).convert("RGB") for name in PHOTOS):
        with torch.no_grad():
            outputs = model(**processor(photo, return_tensors="pt"))
        results += processor.post_process_object_detection(outputs, 0.5, [photo.size[::-1]])
    return results


def test_detr_finds_what_transformers_does(detected, engine):
    with ui.load(DETR, backend=engine) as task:
        results = task.batch_predict([support.photo(name) for name in PHOTOS])
    assert {"cat", "person", "cup"} <= {label for result in results for label in result.labels}
    for ours, theirs in zip(results, detected, strict=True):
        order = theirs["scores"].argsort(descending=True)
        assert ours.label_ids == theirs["labels"][order].tolist()
        np.testing.assert_allclose(np.reshape(ours.boxes, (-1, 4)), theirs["boxes"][order], atol=1)


@pytest.fixture(scope="module")
def segformer(tmp_path_factory):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_attention_heads": [1, 2], "decoder_hidden_size": 16}
    config = transformers.SegformerConfig(num_encoder_blocks=2, num_labels=5, initializer_range=0.3, **sizes)
    model = transformers.SegformerForSemanticSegmentation(config).eval()
    processor, photo = (
        transformers.SegformerImageProcessorPil(size={"height": 96, "width": 128}),
        support.photo("chelsea"),
    )
    for part in (model, processor):
        part.save_pretrained(folder := tmp_path_factory.getbasetemp() / "segformer")
    with torch.no_grad():
        outputs = model(**processor(photo, return_tensors="pt"))
    return folder, photo, processor.post_process_semantic_segmentation(outputs, [photo.size[::-1]])[0].numpy()


def test_an_exported_segmenter_gives_transformers_map(segformer, engine):
    folder, photo, expected = segformer
    with ui.load(folder, backend=engine) as task:
        assert len(np.unique(expected)) > 2
        np.testing.assert_array_equal(task.predict(photo).label_map, expected)


def test_without_pytorch_the_error_names_the_extra(segformer, empty_cache, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ui.UnsupportedError, match=r"ultra-infer\[export\]"):
        ui.load(segformer[0])
