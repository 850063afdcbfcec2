"""The exporter's subprocess, which loads a checkpoint in PyTorch and writes its graphs as ONNX.

    python -m ultra_infer.models.torch_export RECIPE CHECKPOINT OUTPUT

Beside each model.onnx it leaves sample inputs and PyTorch's answers to them, as N.inputs.npz and N.outputs.npz. They
have the sizes that were exported and others, so that `exporter` can check the dynamic axes too.

No code that comes with a checkpoint is run.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ultra_infer.ir.arrays import write_arrays
from ultra_infer.ir.graph import Graph
from ultra_infer.models.recipes import DiffusersPipeline, ExportRecipe, ImageModel, TextEncoder, recipe_from_json
from ultra_infer.sources import image_processor, timm
from ultra_infer.sources.diffusers import INDEX_FILE
from ultra_infer.sources.huggingface import CONFIG_FILE

Inputs = Mapping[str, Any]
"""A model's input tensors by name."""

_OPSET = 18
_EXTERNAL_DATA_FROM_PARAMETERS = 2**26
"""From this size on, PyTorch writes the weights file itself, so that they need not fit in one protobuf message."""

# Each graph has two examples, which differ in every axis that is to be dynamic. PyTorch would fix an axis of size 1.
_BATCH_SIZES = (2, 3)
_IMAGE_SIZES = ((224, 288), (320, 256))
_TEXT_LENGTHS = (9, 13)
_TIMESTEPS = (500.5, 300.5)

_USUAL_IMAGE_SIDE = 224
_FIRST_ORDINARY_TOKEN = 5
"""Many vocabularies start with their special tokens, which the examples avoid."""
_KNOWN_UNETS = ("UNet2DModel", "UNet2DConditionModel")


def main(recipe: ExportRecipe, checkpoint: Path, output: Path) -> None:
    """Export the checkpoint in one folder into another, in the way that the recipe says."""
    # The libraries read these when they are imported, which is why each function imports them itself.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"  # ONNX has no operator for those assertions.
    import torch

    torch.manual_seed(0)
    if isinstance(recipe, DiffusersPipeline):
        _export_pipeline(checkpoint, output)
    elif isinstance(recipe, TextEncoder):
        _export_text_encoder(checkpoint, output)
    else:
        _export_image_model(recipe, checkpoint, output)


def _export_image_model(recipe: ImageModel, checkpoint: Path, output: Path) -> None:
    import torch
    import transformers

    config = json.loads((checkpoint / CONFIG_FILE).read_bytes())
    if timm.is_checkpoint(config) and not config.get("architectures"):
        _export_timm_classifier(checkpoint, timm.input_size(config), output)
        return
    # The exporter gets the strides of PyTorch's fused attention wrong for some models, such as Swin.
    model = _load_model(
        transformers, recipe.auto_class or config["architectures"][0], checkpoint, attn_implementation="eager"
    )
    channels = getattr(model.config, "num_channels", 3)
    size = _processed_image_size(checkpoint) or getattr(model.config, "image_size", _USUAL_IMAGE_SIDE)
    if timm.is_checkpoint(config):
        channels, height, width = timm.input_size(config)
        size = {"height": height, "width": width}
    examples = []
    for batch_size, (height, width) in zip(_BATCH_SIZES, _example_image_sizes(recipe, size), strict=True):
        examples.append({"pixel_values": torch.randn(batch_size, channels, height, width)})
    names = recipe.outputs
    if not names:
        names = tuple(name for name, value in model.float()(**examples[0]).items() if isinstance(value, torch.Tensor))

    def forward(pixel_values: Any) -> list[Any]:
        result = model(pixel_values=pixel_values)
        return [result[name] for name in names]

    _export_graph(model, forward, examples, names, output)


def _export_timm_classifier(checkpoint: Path, input_size: tuple[int, int, int], output: Path) -> None:
    import torch
    from timm import create_model

    model = create_model(f"local-dir:{checkpoint}", pretrained=True, exportable=True)
    examples = [{"pixel_values": torch.randn(batch_size, *input_size)} for batch_size in _BATCH_SIZES]
    _export_graph(model, lambda pixel_values: [model(pixel_values)], examples, ["logits"], output)


def _processed_image_size(checkpoint: Path) -> Any:
    """Return the size that the image processor ends with, as its config writes it: a number, a dict or None."""
    config_file = checkpoint / image_processor.FILE
    if not config_file.is_file():
        return None
    config = json.loads(config_file.read_bytes())
    return config.get("crop_size") if config.get("do_center_crop") else config.get("size")


def _example_image_sizes(recipe: ImageModel, size: Any) -> Sequence[tuple[int, int]]:
    """Return the height and width of each example. They are the same in both unless they are to be dynamic."""
    if isinstance(size, dict):
        height = size.get("height") or size["shortest_edge"]
        width = size.get("width") or size["shortest_edge"]
        size_keys = set(size)
    else:
        height = width = size
        size_keys = set()

    if recipe.dynamic_size == "never" or "height" in size_keys:
        is_dynamic = False
    elif recipe.dynamic_size == "with_shortest_edge":
        is_dynamic = "shortest_edge" in size_keys
    else:
        is_dynamic = True
    return _IMAGE_SIZES if is_dynamic else [(height, width), (height, width)]


def _export_text_encoder(checkpoint: Path, output: Path) -> None:
    import torch
    import transformers

    model = _load_model(transformers, "AutoModel", checkpoint)
    _save_tokenizer(checkpoint, output)
    examples = []
    for batch_size, length in zip(_BATCH_SIZES, _TEXT_LENGTHS, strict=True):
        # Each text is two tokens shorter than the one before, so that the check covers padding.
        text_lengths = length - 2 * torch.arange(batch_size)
        mask = torch.arange(length) < text_lengths[:, None]
        examples.append({"input_ids": _random_tokens(model, batch_size, length), "attention_mask": mask.long()})
    _export_hidden_states(model, examples, output)


def _export_hidden_states(model: Any, examples: Sequence[Inputs], output: Path) -> None:
    """Export a text model with `last_hidden_state` as its only output."""

    def forward(**inputs: Any) -> list[Any]:
        return [model(**inputs).last_hidden_state]

    _export_graph(model, forward, examples, ["last_hidden_state"], output)


def _save_tokenizer(source: Path, output: Path) -> None:
    """Save a tokenizer again. That writes the tokenizer.json that we read, which an old checkpoint may lack."""
    import transformers

    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(output)


def _random_tokens(model: Any, batch_size: int, length: int) -> Any:
    import torch

    return torch.randint(_FIRST_ORDINARY_TOKEN, model.config.vocab_size, (batch_size, length))


def _export_pipeline(checkpoint: Path, output: Path) -> None:
    """Export a diffusers pipeline's U-Net, and its text encoder and VAE decoder if it has them."""
    import diffusers

    components = json.loads((checkpoint / INDEX_FILE).read_bytes())
    unet_class = components["unet"][1]  # Each component is listed as [library, class].
    if unet_class not in _KNOWN_UNETS or "text_encoder_2" in components:
        raise ValueError(
            f"only pipelines of a U-Net and at most one text encoder are known, got {components['_class_name']}"
        )
    has_unet_folder = (checkpoint / "unet").is_dir()
    unet = _load_model(diffusers, unet_class, checkpoint / "unet" if has_unet_folder else checkpoint)

    prompt_shape = None
    if "text_encoder" in components:
        prompt_shape = _export_prompt_encoder(checkpoint, output)
    _export_unet(unet, prompt_shape, output / "unet")
    if "vae" in components:
        _export_vae_decoder(checkpoint / "vae", _latent_shape(unet), output / "vae_decoder")


def _export_prompt_encoder(checkpoint: Path, output: Path) -> Sequence[Any] | None:
    """Export a pipeline's text encoder and tokenizer. Return the shape of one encoded prompt, if it is known."""
    import transformers

    model = _load_model(transformers, "CLIPTextModel", checkpoint / "text_encoder")
    _save_tokenizer(checkpoint / "tokenizer", output / "tokenizer")
    length = model.config.max_position_embeddings  # A prompt is always padded to this length.
    examples = [{"input_ids": _random_tokens(model, batch_size, length)} for batch_size in _BATCH_SIZES]
    _export_hidden_states(model, examples, output / "text_encoder")

    batch_shape = Graph.load(output / "text_encoder" / "model.onnx").outputs[0].shape
    return batch_shape[1:] if batch_shape else None


def _export_unet(unet: Any, prompt_shape: Sequence[Any] | None, output: Path) -> None:
    import torch

    examples = []
    for batch_size, timestep in zip(_BATCH_SIZES, _TIMESTEPS, strict=True):
        example = {
            "sample": torch.randn(batch_size, *_latent_shape(unet)),
            "timestep": torch.full((batch_size,), timestep),
        }
        if prompt_shape is not None:
            example["encoder_hidden_states"] = torch.randn(batch_size, *prompt_shape)
        examples.append(example)

    def forward(**inputs: Any) -> list[Any]:
        return [unet(**inputs).sample]

    _export_graph(unet, forward, examples, ["out_sample"], output)


def _export_vae_decoder(checkpoint: Path, latent_shape: Sequence[int], output: Path) -> None:
    """Export the decoding half of a VAE, for one image at a time."""
    import diffusers
    import torch

    vae = _load_model(diffusers, "AutoencoderKL", checkpoint)
    examples = [{"latent_sample": torch.randn(1, *latent_shape)} for _ in range(2)]

    def forward(latent_sample: Any) -> list[Any]:
        return [vae.decode(latent_sample).sample]

    _export_graph(vae, forward, examples, ["sample"], output)


def _latent_shape(unet: Any) -> tuple[int, ...]:
    """Return the channels, height and width of one sample that a U-Net denoises."""
    size = unet.config.sample_size
    sides = (size, size) if isinstance(size, int) else size
    return (unet.config.in_channels, *sides)


def _load_model(library: Any, class_name: str, checkpoint: Path, **settings: Any) -> Any:
    """Load a model with a class of transformers or diffusers. A missing weight is an error, and not left random."""
    model_class = getattr(library, class_name)
    model, report = model_class.from_pretrained(checkpoint, use_safetensors=True, output_loading_info=True, **settings)
    # Many checkpoints are saved without a pooler. It is removed, so that no output comes from random weights.
    if any(name.startswith("pooler.") for name in report["missing_keys"]):
        model.pooler = None
    missing = sorted(name for name in report["missing_keys"] if "pooler" not in name)
    if missing:
        raise ValueError(f"the checkpoint lacks the weight {missing[0]}, and {len(missing) - 1} more")
    return model


def _export_graph(
    model: Any,
    forward: Callable[..., Sequence[Any]],
    examples: Sequence[Inputs],
    output_names: Sequence[str],
    folder: Path,
) -> None:
    """Write `forward` as model.onnx in a folder, with samples of its answers.

    `forward` takes the inputs by name and runs `model`. Of the two examples, the first is the one that is exported,
    and an axis is dynamic if its size is different in the second.
    """
    import torch

    first, second = examples
    module = _as_module(model, forward)
    program = torch.onnx.export(
        module,
        (),
        kwargs={"inputs": first},
        dynamic_shapes={"inputs": _dynamic_axes(first, second)},
        opset_version=_OPSET,
        input_names=list(first),
        output_names=list(output_names),
    )

    folder.mkdir(exist_ok=True)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    if parameter_count >= _EXTERNAL_DATA_FROM_PARAMETERS:
        program.save(folder / "model.onnx", external_data=True)
    else:
        Graph(program.model_proto).save(folder / "model.onnx")

    batch_of_one = {name: tensor[:1] for name, tensor in second.items()}
    _save_samples(module, [first, second, batch_of_one], output_names, folder)


def _as_module(model: Any, forward: Callable[..., Sequence[Any]]) -> Any:
    """Return a PyTorch module for inference in fp32, which owns the model's weights and runs `forward`."""
    import torch

    class Wrapped(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model.float()

        def forward(self, inputs: Inputs) -> tuple[Any, ...]:
            return tuple(forward(**inputs))

    return Wrapped().eval()


def _dynamic_axes(first: Inputs, second: Inputs) -> dict[str, dict[int, Any]]:
    """Return the axes of each input whose sizes differ between two examples, in the form that PyTorch takes."""
    import torch

    axes_by_input = {}
    for name, tensor in first.items():
        differing = [axis for axis, size in enumerate(tensor.shape) if size != second[name].shape[axis]]
        axes_by_input[name] = dict.fromkeys(differing, torch.export.Dim.DYNAMIC)
    return axes_by_input


def _save_samples(module: Any, samples: Sequence[Inputs], output_names: Sequence[str], folder: Path) -> None:
    """Run the module on each set of inputs, and save both the inputs and its outputs."""
    import torch

    for index, inputs in enumerate(samples):
        with torch.no_grad():
            outputs = dict(zip(output_names, module(inputs), strict=True))
        write_arrays(folder / f"{index}.inputs.npz", {name: tensor.numpy() for name, tensor in inputs.items()})
        write_arrays(folder / f"{index}.outputs.npz", {name: tensor.numpy() for name, tensor in outputs.items()})


if __name__ == "__main__":
    recipe_json, checkpoint_folder, output_folder = sys.argv[1:]
    main(recipe_from_json(recipe_json), Path(checkpoint_folder), Path(output_folder))
