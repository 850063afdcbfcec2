"""What can be told about a model file without parsing it.

Users often pass a checkpoint, a Git LFS pointer or a web page in place of a model. The checks here recognise those
by their suffix or first bytes, so that the error can say what the file is and what to do about it.
"""

from pathlib import Path, PurePath
from typing import TypeVar

from ultra_infer.base.errors import ModelError

AnyPath = TypeVar("AnyPath", bound=PurePath)

START_BYTES = 64
"""How much of a file's start is enough to recognise it."""
_MAX_SAFETENSORS_HEADER_BYTES = 100_000_000

# Each description completes the sentence "FILE is ...".
_EXPORT_ADVICE = "Export it to ONNX first."
_PYTORCH = f"a PyTorch checkpoint. {_EXPORT_ADVICE}"
_PICKLE = f"a Python pickle, such as a PyTorch checkpoint. {_EXPORT_ADVICE}"
_PADDLE = "a Paddle model. Convert it with paddle2onnx."
_GGUF = "a llama.cpp model. Use the safetensors checkpoint that it was made from."
_WEB_PAGE = "a web page, not a model. Download the raw file."

_DESCRIPTION_BY_SUFFIX = {
    ".pt": _PYTORCH,
    ".pth": _PYTORCH,
    ".ckpt": f"a training checkpoint. {_EXPORT_ADVICE}",
    ".pdmodel": _PADDLE,
    ".pdiparams": _PADDLE,
    ".safetensors": "weights without a graph. Give its folder, with config.json, to `ultra_infer.load`.",
    ".tflite": f"a LiteRT model. {_EXPORT_ADVICE}",
    ".gguf": _GGUF,
}
_DESCRIPTION_BY_MAGIC_BYTES = {
    b"version https://git-lfs": "a Git LFS pointer, not the model itself. Run `git lfs pull`.",
    b"PK\x03\x04": f"a zip archive, such as a PyTorch checkpoint. {_EXPORT_ADVICE}",
    b"\x80\x02": _PICKLE,
    b"\x80\x04": _PICKLE,
    b"<!DOCTYPE html": _WEB_PAGE,
    b"<!doctype html": _WEB_PAGE,
    b"GGUF": _GGUF,
}


def weights_beside(model: AnyPath) -> AnyPath:
    """Return where a model that is not ONNX keeps its weights, as OpenVINO's model.xml has model.bin."""
    return model.with_suffix(".bin")


def files_of(model: Path) -> list[Path]:
    """Return the existing files of a model that is not ONNX: the model itself, then its weights."""
    files = dict.fromkeys([model, weights_beside(model)])
    return [file for file in files if file.is_file()]


def check_model_file(path: Path) -> None:
    """Raise `ModelError` if the file is missing or empty, or is recognisably something that no engine reads."""
    start = read_start(path)
    description = _DESCRIPTION_BY_SUFFIX.get(path.suffix.lower())
    # An empty file is reported as empty, whatever its suffix.
    if start and description:
        raise ModelError(f"{path} is {description}")
    check_start(start, path)


def check_start(start: bytes, name: object) -> None:
    """Raise `ModelError` if a file's first bytes show that it is no model. The message calls the file `name`."""
    if not start:
        raise ModelError(f"{name} is empty. Download or export it again.")
    if _is_safetensors(start):  # Its first bytes are a length, which may happen to equal some magic bytes.
        return
    for magic_bytes, description in _DESCRIPTION_BY_MAGIC_BYTES.items():
        if start.startswith(magic_bytes):
            raise ModelError(f"{name} is {description}")


def _is_safetensors(start: bytes) -> bool:
    """Tell whether a file starts as safetensors does: with its header's length in 8 bytes, and then a JSON object."""
    header_length = int.from_bytes(start[:8], "little")
    return header_length <= _MAX_SAFETENSORS_HEADER_BYTES and start[8:9] == b"{"


def read_start(path: Path) -> bytes:
    """Return a file's first bytes, for `check_start`. Raise `ModelError` if the path is not a readable file."""
    if path.is_dir():
        raise ModelError(f"{path} is a folder, not a model file. `ultra_infer.load` takes folders.")
    if not path.is_file():
        raise ModelError(f"the model file {path} does not exist")
    try:
        with path.open("rb") as file:
            return file.read(START_BYTES)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
