"""Exporting a checkpoint that no model family builds to ONNX, with PyTorch.

PyTorch runs in a subprocess, `torch_export`, so that it is never imported into the process that serves the model.
This module starts that subprocess, checks the graphs that it writes, and keeps them in the cache.
"""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.base.progress import progress
from ultra_infer.contract.option import VERIFY_OFF, RuntimeOption
from ultra_infer.ir.arrays import read_arrays
from ultra_infer.models.recipes import DiffusersPipeline, ExportRecipe, recipe_as_json
from ultra_infer.runtime.agreement import TOLERANCES, relative_error
from ultra_infer.runtime.runtime import Runtime
from ultra_infer.sources import timm
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.huggingface import CONFIG_FILE

_EXPORT_VERSION = 1
"""A part of the cache key. Raise it when a change makes the graphs that are already exported obsolete."""
_SUBPROCESS_MODULE = "ultra_infer.models.torch_export"
_ERROR_CHARACTERS_SHOWN = 1500

_WEIGHTS_STEMS = ("model", "diffusion_pytorch_model")
_WEIGHTS_SUBFOLDERS = ("", "unet", "vae", "text_encoder")


def weights_of(folder: ModelFolder) -> list[str]:
    """Return the safetensors files that an export would read. Variants such as model.fp16.safetensors are not read."""
    return [name for name in folder.files if _is_weights_file(name)]


def _is_weights_file(name: str) -> bool:
    subfolder = name.rpartition("/")[0]
    stem = Path(name).stem.partition("-")[0]  # A shard is named like model-00001-of-00002.safetensors.
    return name.endswith(".safetensors") and subfolder in _WEIGHTS_SUBFOLDERS and stem in _WEIGHTS_STEMS


def export(folder: ModelFolder, task: str, recipe: ExportRecipe, cache: Cache) -> ModelFolder:
    """Return a folder with the checkpoint's ONNX graphs and configs, laid out as Optimum would write it.

    The folder is made on first use, and then cached. It is refused if a graph's answers differ from PyTorch's.
    """
    key = _cache_key(folder, task)
    if cache.find("models", key) is None:
        _require_packages(recipe, folder)

    def build(output: Path) -> None:
        _copy_side_files(folder, output)
        with progress(f"Exporting {folder.name} with PyTorch"):
            _run_subprocess(recipe, folder, output)
            _check_against_pytorch(output, folder.name)

    exported = ModelFolder(cache.folder("models", key, build, folder.name))
    exported.name = folder.name
    return exported


def find_export(folder: ModelFolder, task: str, cache: Cache) -> ModelFolder | None:
    """Return what `export` has made of a checkpoint, if that is in the cache."""
    path = cache.find("models", _cache_key(folder, task))
    return None if path is None else ModelFolder(path)


def _cache_key(folder: ModelFolder, task: str) -> list[object]:
    # Taking the digests also downloads a hub model's files, which the subprocess expects on the disk.
    digests = [(name, folder.digest(name)) for name in (*folder.side_files, *weights_of(folder))]
    return ["exported", _EXPORT_VERSION, task, digests]


def _require_packages(recipe: ExportRecipe, folder: ModelFolder) -> None:
    """Raise `UnsupportedError` unless all that the subprocess will import is installed."""
    packages = ["torch", "onnxscript", "transformers"]
    if isinstance(recipe, DiffusersPipeline):
        packages.append("diffusers")
    command = "pip install 'ultra-infer[export]'"
    if timm.is_checkpoint(folder.first_json(CONFIG_FILE)):
        packages.append("timm")
        command += " timm"
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    if missing:
        raise UnsupportedError(
            f"{folder.name} has no ONNX file and no built-in architecture, and exporting it needs "
            f"{', '.join(missing)}. Run: {command}"
        )


def _copy_side_files(folder: ModelFolder, output: Path) -> None:
    for name in folder.side_files:
        (output / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder.path(name), output / name)


def _run_subprocess(recipe: ExportRecipe, folder: ModelFolder, output: Path) -> None:
    """Have PyTorch write the graphs into `output`. If it fails, raise `UnsupportedError` with the end of its log."""
    command = [sys.executable, "-m", _SUBPROCESS_MODULE, recipe_as_json(recipe), str(folder.root), str(output)]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if process.returncode != 0:
        log_end = process.stderr.strip()[-_ERROR_CHARACTERS_SHOWN:]
        raise UnsupportedError(f"PyTorch cannot export {folder.name}: {log_end}")


def _check_against_pytorch(output: Path, model_name: str) -> None:
    """Run each graph on the samples that the subprocess left beside it, and then delete those.

    Raise `ModelError` if an answer differs from the one that PyTorch gave.
    """
    for inputs_file in sorted(output.rglob("*.inputs.npz")):
        outputs_file = inputs_file.with_name(inputs_file.name.replace("inputs", "outputs"))
        with Runtime(RuntimeOption(inputs_file.with_name("model.onnx"), verify=VERIFY_OFF)) as runtime:
            actual = runtime.infer(read_arrays(inputs_file))
            expected = list(read_arrays(outputs_file).values())
            error = relative_error(actual, expected)
        if error > TOLERANCES["fp32"]:
            raise ModelError(f"the export of {model_name} differs from the original by {error:.2g}, so it is not used")
        inputs_file.unlink()
        outputs_file.unlink()
