"""The exporter's process: `python -m ultra_infer.models.tracing RECIPE CHECKPOINT OUTPUT`.

Beside each graph it leaves inputs and PyTorch's answers, at the traced sizes and at others.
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
from ultra_infer.sources.diffusers import INDEX_FILE

_OPSET = 18

Example = Callable[[int], Mapping[str, Any]]
"""Inputs for trial 0, which is traced, and for trial 1, which differs in each axis that should be dynamic."""


def trace(model: Any, call: Callable[..., Sequence[Any]], example: Example, outputs: list[str], folder: Path) -> None:
    import torch

    class Wrapped(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model.float()

        def forward(self, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
            return tuple(call(**inputs))

    torch.manual_seed(0)
    wrapped, trials = Wrapped().eval(), [dict(example(0)), dict(example(1))]
    dynamic = {
        name: {
            axis: torch.export.Dim.DYNAMIC
            for axis, size in enumerate(value.shape)
            if size != trials[1][name].shape[axis]
        }
        for name, value in trials[0].items()
    }
    names = {"input_names": list(dynamic), "output_names": outputs}
    program = torch.onnx.export(
        wrapped, (), kwargs={"inputs": trials[0]}, dynamic_shapes={"inputs": dynamic}, opset_version=_OPSET, **names
    )
    model_proto = program.model_proto if sum(p.numel() for p in model.parameters()) < 2**26 else None
    folder.mkdir(exist_ok=True)
    if model_proto is None:
        program.save(folder / "model.onnx", external_data=True)
    else:
        Graph(model_proto).save(folder / "model.onnx")
    for index, inputs in enumerate([*trials, {name: value[:1] for name, value in trials[1].items()}]):
        with torch.no_grad():
            answers = dict(zip(outputs, wrapped(inputs), strict=True))
        for side, tensors in (("inputs", inputs), ("outputs", answers)):
            write_arrays(folder / f"{index}.{side}.npz", {name: value.numpy() for name, value in tensors.items()})


def _load(library: Any, kind: str, source: Path) -> Any:
    model, report = getattr(library, kind).from_pretrained(source, use_safetensors=True, output_loading_info=True)
    if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
        raise ValueError(f"the checkpoint lacks the weight {missing[0]}, and {len(missing) - 1} more")
    return model


def _vision(recipe: ImageModel, source: Path, output: Path) -> None:
    import torch
    import transformers

    kind, names = recipe.auto_class, list(recipe.outputs)
    model = _load(transformers, kind, source)
    settings = source / "preprocessor_config.json"
    stated = json.loads(settings.read_bytes()) if settings.is_file() else {}
    size = stated.get("crop_size") if stated.get("do_center_crop") else stated.get("size")
    size = size or getattr(model.config, "image_size", 224)
    sides = [
        size.get(side) or size["shortest_edge"] if isinstance(size, dict) else size for side in ("height", "width")
    ]
    fixed = recipe.dynamic_size == "never" or (
        recipe.dynamic_size == "with_shortest_edge" and not (isinstance(size, dict) and "shortest_edge" in size)
    )
    sizes = [sides] * 2 if fixed or (isinstance(size, dict) and "height" in size) else [(224, 288), (320, 256)]

    def call(pixel_values: Any) -> list[Any]:
        return [result[name] for result in [model(pixel_values=pixel_values)] for name in names]

    trace(model, call, lambda trial: {"pixel_values": torch.randn(2 + trial, 3, *sizes[trial])}, names, output)


def _text(source: Path, tokenizer: Path, output: Path, pipeline: bool) -> None:
    import torch
    import transformers

    model = _load(transformers, "CLIPTextModel" if pipeline else "AutoModel", source)
    words = transformers.AutoTokenizer.from_pretrained(tokenizer)
    words.save_pretrained(output.parent / "tokenizer" if pipeline else output)

    def example(trial: int) -> dict[str, Any]:
        length = model.config.max_position_embeddings if pipeline else 9 + 4 * trial
        ids = torch.randint(5, model.config.vocab_size, (2 + trial, length))
        mask = (torch.arange(length) < length - 2 * torch.arange(2 + trial)[:, None]).long()
        return {"input_ids": ids} if pipeline else {"input_ids": ids, "attention_mask": mask}

    trace(model, lambda **inputs: [model(**inputs).last_hidden_state], example, ["last_hidden_state"], output)


def _pipeline(source: Path, output: Path) -> None:
    import diffusers
    import torch

    parts = json.loads((source / INDEX_FILE).read_bytes())
    if parts["unet"][1] not in ("UNet2DModel", "UNet2DConditionModel") or "text_encoder_2" in parts:
        raise ValueError(
            f"only pipelines of a U-Net and at most one text encoder are known, got {parts['_class_name']}"
        )
    unet = _load(diffusers, parts["unet"][1], source / "unet" if (source / "unet").is_dir() else source)
    size = [unet.config.sample_size] * 2 if isinstance(unet.config.sample_size, int) else unet.config.sample_size
    states = None
    if "text_encoder" in parts:
        _text(source / "text_encoder", source / "tokenizer", output / "text_encoder", pipeline=True)
        states = Graph.load(output / "text_encoder" / "model.onnx").outputs[0].shape

    def sample(trial: int) -> Any:
        return torch.randn(2 + trial, unet.config.in_channels, *size)

    def example(trial: int) -> dict[str, Any]:
        text = {"encoder_hidden_states": torch.randn(2 + trial, *states[1:])} if states else {}
        return {"sample": sample(trial), "timestep": torch.full((2 + trial,), 500.5 - 200 * trial), **text}

    trace(unet, lambda **inputs: [unet(**inputs).sample], example, ["out_sample"], output / "unet")
    if "vae" in parts:
        vae = _load(diffusers, "AutoencoderKL", source / "vae")
        trace(
            vae,
            lambda latent_sample: [vae.decode(latent_sample).sample],
            lambda trial: {"latent_sample": sample(0)[:1]},
            ["sample"],
            output / "vae_decoder",
        )


def main(recipe: ExportRecipe, source: Path, output: Path) -> None:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    if isinstance(recipe, DiffusersPipeline):
        _pipeline(source, output)
    elif isinstance(recipe, TextEncoder):
        _text(source, source, output, pipeline=False)
    else:
        _vision(recipe, source, output)


if __name__ == "__main__":
    main(recipe_from_json(sys.argv[1]), *map(Path, sys.argv[2:]))
