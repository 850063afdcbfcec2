"""The vision families against their own libraries, from a photo to the result."""

import numpy as np
import pytest

import support
import ultra_infer as ui
from models import test_against_transformers as tiny

pytestmark = pytest.mark.vision

TIMM_VARIANTS = ["resnet18d", "resnet26", "resnet26d", "resnet34", "wide_resnet50_2", "resnext50_32x4d"]


@pytest.fixture(scope="module")
def photo():
    """Its sides leave an odd margin around a centre crop."""
    return support.photo("chelsea").resize((453, 300))


def timm_scores(model, photo):
    import timm
    import torch

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        return model.eval()(transform(photo)[None])[0].softmax(0).numpy()


def save_random_timm_model(name, folder, **config):
    import timm
    import torch

    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=4)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):  # The last one of each block starts at zero, and hides the block.
            module.weight.data.uniform_(0.2, 0.8)
            module.running_mean.uniform_(-0.2, 0.2)
    timm.models.save_for_hf(model, folder, model_config=config, safe_serialization=True)
    return model


def test_a_timm_checkpoint_gives_its_scores_and_names(photo, engine):
    import timm

    expected = timm_scores(timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True), photo)
    with ui.load("timm/resnet18.a1_in1k", backend=engine) as model:
        result = model.predict(photo)
    assert result.label_ids == np.argsort(-expected)[:5].tolist()
    np.testing.assert_allclose(result.scores, expected[result.label_ids], atol=1e-4)
    assert "cat" in result.labels[0]


@pytest.mark.parametrize("name", [*TIMM_VARIANTS, "mobilenetv3_small_050"])
def test_a_variant_of_timm_is_built_and_any_other_exported(name, photo, tmp_path):
    expected = timm_scores(save_random_timm_model(name, tmp_path, label_names=list("abcd")), photo)
    with ui.load(tmp_path) as model:
        result = model.predict(photo)
    np.testing.assert_allclose(result.scores, expected[result.label_ids], atol=1e-5)
    assert result.labels == ["abcd"[index] for index in result.label_ids]


def test_each_name_of_timm_has_the_layers_that_timm_gives_it():
    import timm
    import torch

    from ultra_infer.models.timm_resnet import VARIANTS

    for name, variant in VARIANTS.items():
        with torch.device("meta"):
            model = timm.create_model(name)
        assert tuple(len(getattr(model, f"layer{stage}")) for stage in (1, 2, 3, 4)) == variant.depths
        convolution = model.layer1[0].conv2
        assert (convolution.groups, convolution.out_channels) == (variant.groups, variant.groups * variant.base_width)


def test_dinov2_gives_the_vector_of_transformers(photo, engine):
    import transformers

    inputs = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small", backend="pil")(
        photo, return_tensors="pt"
    )
    expected = transformers.AutoModel.from_pretrained("facebook/dinov2-small")(**inputs)
    with ui.load("facebook/dinov2-small", backend=engine) as model:
        assert model.task == "embed_image"
        np.testing.assert_allclose(model.predict(photo), expected.pooler_output[0].detach(), atol=1e-3)
        mean = expected.last_hidden_state[0].mean(0).detach().numpy()
        np.testing.assert_allclose(
            model.predict(photo, pooling="mean", normalize=True), mean / np.linalg.norm(mean), atol=1e-4
        )


def saved_with_processor(architecture, config, processor, folder):
    from ultra_infer.conformance.families import _random_model

    model = _random_model(architecture, config)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.requires_grad_(False)


def test_segformer_gives_the_map_of_transformers(photo, tmp_path):
    import transformers

    processor = transformers.SegformerImageProcessorPil(size={"height": 96, "width": 128})
    reference = saved_with_processor("SegformerForSemanticSegmentation", tiny.SEGFORMER, processor, tmp_path)
    outputs = reference(**processor(photo, return_tensors="pt"))
    expected = processor.post_process_semantic_segmentation(outputs, [photo.size[::-1]])[0].numpy()
    with ui.load(tmp_path) as model:
        assert np.mean(model.predict(photo).label_map == expected) > 0.9999
    assert len(np.unique(expected)) > 1


@pytest.mark.filterwarnings(support.TIES_ON_OPENVINO)
def test_rt_detr_gives_the_objects_of_transformers(photo, tmp_path, engine):
    import transformers

    processor = transformers.RTDetrImageProcessorPil(size={"height": 128, "width": 160})
    reference = saved_with_processor("RTDetrForObjectDetection", tiny.RT_DETR, processor, tmp_path)
    outputs = reference(**processor(photo, return_tensors="pt"))
    expected = processor.post_process_object_detection(outputs, 0.3, [photo.size[::-1]])[0]
    with ui.load(tmp_path, backend=engine) as model:
        result = model.predict(photo, score_threshold=0.3)
    assert result.label_ids == expected["labels"].tolist() != []
    np.testing.assert_allclose(result.scores, expected["scores"], atol=1e-4)
    np.testing.assert_allclose(result.boxes, expected["boxes"], atol=0.05)


def test_an_encoder_that_no_family_builds_is_exported_without_a_pooler_that_it_lacks(photo, tmp_path):
    import transformers

    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, image_size=32
    )
    reference = transformers.ViTModel(config, add_pooling_layer=False).eval().requires_grad_(False)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    reference.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = reference(**processor(photo, return_tensors="pt")).last_hidden_state[0, 0]
    with ui.load(tmp_path) as model:
        np.testing.assert_allclose(model.predict(photo), expected, atol=1e-4)
