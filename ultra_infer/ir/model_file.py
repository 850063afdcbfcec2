"""Telling a user what a file is when it is not the model that they thought."""

from pathlib import Path, PurePath
from typing import TypeVar

from ultra_infer.base.errors import ModelError

AnyPath = TypeVar("AnyPath", bound=PurePath)

_EXPORT = "Export it to ONNX first."
_PADDLE = "a Paddle model. Convert it with paddle2onnx."
_BY_SUFFIX = {
    ".pt": f"a PyTorch checkpoint. {_EXPORT}",
    ".pth": f"a PyTorch checkpoint. {_EXPORT}",
    ".ckpt": f"a training checkpoint. {_EXPORT}",
    ".pdmodel": _PADDLE,
    ".pdiparams": _PADDLE,
    ".safetensors": "weights without a graph. Give its folder, with config.json, to `ultra_infer.load`.",
    ".tflite": f"a LiteRT model. {_EXPORT}",
    ".gguf": "a llama.cpp model. Use the safetensors checkpoint that it was made from.",
}
_BY_START = {
    b"version https://git-lfs": "a Git LFS pointer, not the model itself. Run `git lfs pull`.",
    b"PK\x03\x04": f"a zip archive, such as a PyTorch checkpoint. {_EXPORT}",
    b"\x80\x02": f"a Python pickle, such as a PyTorch checkpoint. {_EXPORT}",
    b"\x80\x04": f"a Python pickle, such as a PyTorch checkpoint. {_EXPORT}",
    b"<!DOCTYPE html": "a web page, not a model. Download the raw file.",
    b"<!doctype html": "a web page, not a model. Download the raw file.",
    b"GGUF": _BY_SUFFIX[".gguf"],
}


def weights_beside(model: AnyPath) -> AnyPath:
    """Return where a model that is not ONNX keeps its weights, as OpenVINO's model.xml has model.bin."""
    return model.with_suffix(".bin")


def files_of(model: Path) -> list[Path]:
    """Return the existing files of a model that is not ONNX: the model itself, then its weights."""
    files = dict.fromkeys([model, weights_beside(model)])
    return [file for file in files if file.is_file()]


def check_start(start: bytes, name: object) -> None:
    """Raises if a model's first bytes show that it is something else."""
    if not start:
        raise ModelError(f"{name} is empty. Download or export it again.")
    for magic, what in _BY_START.items():
        if start.startswith(magic):
            raise ModelError(f"{name} is {what}")


def read_start(path: Path) -> bytes:
    if path.is_dir():
        raise ModelError(f"{path} is a folder, not a model file. `ultra_infer.load` takes folders.")
    if not path.is_file():
        raise ModelError(f"the model file {path} does not exist")
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def check_model_file(path: Path) -> None:
    """Raises if the file is missing, or is recognisably nothing that an engine could read."""
    start = read_start(path)
    if start and (what := _BY_SUFFIX.get(path.suffix.lower())):
        raise ModelError(f"{path} is {what}")
    check_start(start, path)
