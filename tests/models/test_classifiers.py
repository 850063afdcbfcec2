import json

import numpy as np
import pytest
from PIL import Image

import support
import ultra_infer as ui
from ultra_infer.sources.hub import HubFolder


@pytest.fixture
def checkpoint(tmp_path):
    """ResNet-50 as a local folder, with a config that a test may edit."""
    hub = HubFolder(support.RESNET, None, ui.Cache())
    (tmp_path / "model.safetensors").symlink_to(hub.path("model.safetensors"))
    for name in ("config.json", "preprocessor_config.json"):
        (tmp_path / name).write_bytes(hub.path(name).read_bytes())
    return tmp_path


@pytest.mark.parametrize(
    ("file", "change", "error", "message"),
    [
        ("config.json", {"hidden_act": "mish"}, ui.UnsupportedError, "hidden_act"),
        ("config.json", {"squeeze_excite": True}, ui.UnsupportedError, "squeeze_excite"),
        ("config.json", {"depths": [3, 4, 6, 2]}, ui.ModelError, "does not call for"),
        ("config.json", {"embedding_size": 32}, ui.ModelError, "calls for floats of shape"),
        (
            "config.json",
            {"architectures": ["Swin"]},
            ui.UnsupportedError,
            r"no built-in architecture.*pip install .*export|cannot export",
        ),
        ("preprocessor_config.json", {"do_flip": True}, ui.UnsupportedError, "do_flip"),
    ],
)
def test_a_config_value_that_is_not_implemented_is_an_error(checkpoint, file, change, error, message):
    (checkpoint / file).write_text(json.dumps(json.loads((checkpoint / file).read_text()) | change))
    with pytest.raises(error, match=message):
        ui.load(checkpoint)


@pytest.mark.live
@pytest.mark.parametrize("name", [support.RESNET, support.VIT])
def test_logits_and_the_top_five_are_those_of_transformers(name, engine, cat):
    import torch
    import transformers

    family = "ConvNext" if name == support.RESNET else "ViT"
    processor = getattr(transformers, f"{family}ImageProcessorPil").from_pretrained(name)
    pixels = processor(Image.open(cat), return_tensors="np")["pixel_values"]
    with torch.no_grad():
        expected = transformers.AutoModelForImageClassification.from_pretrained(name)(torch.tensor(pixels)).logits[0]
    with ui.load(name, backend=engine, task="tensor") as bare:
        np.testing.assert_allclose(bare.predict({"pixel_values": pixels})["logits"][0], expected, rtol=0, atol=1e-3)
    with ui.load(name, backend=engine) as task:
        result = task.predict(cat)
    assert result.label_ids == expected.topk(5).indices.tolist()
    np.testing.assert_allclose(result.scores, expected.softmax(0).topk(5).values, atol=1e-4)


@pytest.mark.live
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("ResNet", {"layer_type": "basic", "downsample_in_first_stage": True, "hidden_act": "silu"}),
        ("ResNet", {"downsample_in_bottleneck": True, "hidden_act": "gelu_new"}),
        ("ViT", {"qkv_bias": False, "hidden_act": "quick_gelu"}),
    ],
)
def test_the_variants_of_each_architecture_match_transformers(family, config, tmp_path):
    import torch
    import transformers

    small = {
        "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
        "ViT": {"hidden_size": 24, "num_hidden_layers": 2, "intermediate_size": 16, "image_size": 32, "patch_size": 8},
    }[family]
    torch.manual_seed(0)
    settings = getattr(transformers, f"{family}Config")(**small, **config, initializer_range=0.5)
    model, x = getattr(transformers, f"{family}ForImageClassification")(settings).eval(), torch.randn(2, 3, 32, 32)
    model.save_pretrained(tmp_path, max_shard_size="4KB")
    with ui.load(tmp_path, task="tensor") as task, torch.no_grad():
        np.testing.assert_allclose(task.predict({"pixel_values": x.numpy()})["logits"], model(x).logits, atol=1e-4)
