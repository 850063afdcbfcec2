"""ONNX for the architectures that have no builder, through PyTorch in a process of its own."""

import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.base.progress import progress
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.arrays import read_arrays
from ultra_infer.models.recipes import DiffusersPipeline, ExportRecipe, recipe_as_json
from ultra_infer.runtime.agreement import TOLERANCES, relative_error
from ultra_infer.runtime.runtime import Runtime
from ultra_infer.sources.folder import ModelFolder

_VERSION = 1
_WEIGHTS = ("model", "diffusion_pytorch_model")
_COMPONENTS = ("", "unet", "vae", "text_encoder")


def weights_of(folder: ModelFolder) -> list[str]:
    """The safetensors files that the exporter would read. Variants, such as model.fp16.safetensors, are left."""
    return [
        name
        for name in folder.files
        if name.endswith(".safetensors")
        and name.rpartition("/")[0] in _COMPONENTS
        and Path(name).stem.partition("-")[0] in _WEIGHTS
    ]


def export(folder: ModelFolder, task: str, recipe: ExportRecipe, cache: Cache) -> ModelFolder:
    """A folder as Optimum would write it, made on first use. Each graph is checked against the original."""
    weights, configs = weights_of(folder), folder.side_files
    key = ["exported", _VERSION, task, [(name, folder.digest(name)) for name in (*configs, *weights)]]
    if cache.find("models", key) is None:
        needed = ["torch", "onnxscript", "transformers", *["diffusers"] * isinstance(recipe, DiffusersPipeline)]
        if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
            raise UnsupportedError(
                f"{folder.name} has no ONNX file and no built-in architecture, and exporting it needs "
                f"{', '.join(missing)}. Run: pip install 'ultra-infer[export]'"
            )

    def build(output: Path) -> None:
        for name in configs:
            (output / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder.path(name), output / name)
        with progress(f"Exporting {folder.name} with PyTorch"):
            command = [
                sys.executable,
                "-m",
                "ultra_infer.models.tracing",
                recipe_as_json(recipe),
                str(folder.root),
                str(output),
            ]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
            if done.returncode:
                raise UnsupportedError(f"PyTorch cannot export {folder.name}: {done.stderr.strip()[-1500:]}")
            for sample in sorted(output.rglob("*.inputs.npz")):
                _check(sample, folder.name)

    exported = ModelFolder(cache.folder("models", key, build, folder.name))
    exported.name = folder.name
    return exported


def _check(sample: Path, name: str) -> None:
    answers = sample.with_name(sample.name.replace("inputs", "outputs"))
    with Runtime(RuntimeOption(sample.with_name("model.onnx"))) as runtime:
        error = relative_error(runtime.infer(read_arrays(sample)), list(read_arrays(answers).values()))
    if error > TOLERANCES["fp32"]:
        raise ModelError(f"the export of {name} differs from the original by {error:.2g}, so it is not used")
    sample.unlink()
    answers.unlink()
