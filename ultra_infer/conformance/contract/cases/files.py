"""These cases test a backend with model files and caches as they are found in practice, damaged ones included."""

import contextlib
import dataclasses
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError
from ultra_infer.conformance.contract.assertions import require_error, require_multiplies_by
from ultra_infer.conformance.contract.backend_under_test import BackendUnderTest
from ultra_infer.conformance.contract.registry import case
from ultra_infer.conformance.contract.sample_models import (
    scaling_model,
)
from ultra_infer.conformance.isolated_process import IsolatedProcess
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.graph import Graph
from ultra_infer.runtime.runtime import Runtime

_SECONDS_TO_FILL_THE_CACHE = 300


def _save_with_external_weights(backend: BackendUnderTest) -> Path:
    """Write inner/model.onnx, which triples its input, with its weights in model.onnx.data. Return the model's path."""
    return Graph(scaling_model(3)).save(backend.folder / "inner" / "model.onnx").file()


@case(required=True)
def bytes_load_like_a_file(backend: BackendUnderTest) -> None:
    """A model may be given as bytes."""
    model_bytes = scaling_model(2, size=8).SerializeToString()
    with Runtime(dataclasses.replace(backend.option, model=model_bytes)) as runtime:
        require_multiplies_by(runtime, 2, "a wrong result from a model given as bytes")


@case(required=True)
def any_path_loads(backend: BackendUnderTest) -> None:
    """A model's path may have spaces and characters outside ASCII."""
    path = Graph(scaling_model(2)).save(backend.folder / "mes modèles 模型" / "a b é.onnx").file()
    require_multiplies_by(backend.load(path), 2, "a wrong result from a path with spaces and accents")


@case()
def external_weights_load_from_any_directory(backend: BackendUnderTest) -> None:
    """A weights file is found beside its model, whatever the working directory is or later becomes."""
    path = _save_with_external_weights(backend)
    with contextlib.chdir(backend.folder):
        runtime = backend.load(path.relative_to(backend.folder))
    require_multiplies_by(runtime, 3, "a wrong result with external weights")


@case(required=True)
def missing_weights_are_named(backend: BackendUnderTest) -> None:
    """A missing weights file raises an error with the file's name."""
    path = _save_with_external_weights(backend)
    path.with_name("model.onnx.data").unlink()
    with require_error(ModelError, "a model without its weights file", ["model.onnx.data"]):
        backend.load(path)


@case(required=True)
def weights_outside_the_folder_are_refused(backend: BackendUnderTest) -> None:
    """A model may not refer to a weights file outside its own folder."""
    path = _save_with_external_weights(backend)
    model = Graph.load(path).copy_model()
    path.with_name("model.onnx.data").rename(backend.folder / "outer.data")
    location = model.graph.initializer[0].external_data[0]
    location.value = "../outer.data"
    with require_error(ModelError, "weights outside the model's folder", ["outside"]):
        backend.load(backend.save(model, "inner/model.onnx"))


@case(required=True)
def what_is_not_a_model_is_named(backend: BackendUnderTest) -> None:
    """A file that is not an ONNX model raises an error with its name, and with what it seems to be."""
    model_bytes = scaling_model(2, size=8).SerializeToString()
    checkpoint = io.BytesIO()
    with zipfile.ZipFile(checkpoint, "w") as archive:
        archive.writestr("data.pkl", b"")
    for name, content, diagnosis in (
        ("empty.onnx", b"", "empty"),
        ("pointer.onnx", b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("half.onnx", model_bytes[: len(model_bytes) // 2], "truncated"),
        ("model.pt", checkpoint.getvalue(), "PyTorch"),
    ):
        path = backend.folder / name
        path.write_bytes(content)
        with require_error(ModelError, f"the file {name}", [name, diagnosis]):
            backend.load(path)


@case(required=True)
def a_replaced_model_is_read_again(backend: BackendUnderTest) -> None:
    """The cache goes by a model's content, and not by its name, size or date."""
    path = backend.save(scaling_model(2), "model.onnx")
    before = path.stat()
    with backend.load(path) as runtime:
        require_multiplies_by(runtime, 2, "a wrong result")
    backend.save(scaling_model(3), "model.onnx")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    require_multiplies_by(
        backend.load(path), 3, "a stale cache entry was used for a model of the same name, size and date"
    )


@case(required=True)
def a_truncated_cache_entry_is_rebuilt(backend: BackendUnderTest) -> None:
    """A cache entry whose files were cut short is built again, whether or not its manifest is intact."""
    path = backend.save(scaling_model(2))
    for keep_manifests in (True, False):
        with backend.load(path) as runtime:
            require_multiplies_by(runtime, 2, "a wrong result")
        _halve_cached_files(keep_manifests)
        with backend.load(path) as runtime:
            require_multiplies_by(runtime, 2, "a damaged cache entry was used")


def _halve_cached_files(keep_manifests: bool) -> None:
    for file in Cache().root.rglob("*"):
        is_manifest = file.name.startswith(".")
        if file.is_file() and not (keep_manifests and is_manifest):
            os.truncate(file, file.stat().st_size // 2)


@case(required=True)
def a_cache_that_cannot_be_written_is_no_obstacle(backend: BackendUnderTest) -> None:
    """A model loads even if the cache's folder cannot be made."""
    path = backend.save(scaling_model(2))
    os.environ["ULTRA_INFER_CACHE"] = str(path / "cache")  # Even root cannot make a folder inside a file.
    require_multiplies_by(backend.load(path), 2, "a wrong result without a cache")


def _load_and_check(option: RuntimeOption) -> None:
    with Runtime(option) as runtime:
        require_multiplies_by(runtime, 2, "a wrong result while another process filled the cache")


@case(required=True)
def two_processes_fill_the_cache_at_once(backend: BackendUnderTest) -> None:
    """Two processes can load one model into an empty cache together, and what they leave there works."""
    option = dataclasses.replace(backend.option, model=backend.save(scaling_model(2)))
    with (
        IsolatedProcess(_SECONDS_TO_FILL_THE_CACHE) as first,
        IsolatedProcess(_SECONDS_TO_FILL_THE_CACHE) as second,
        ThreadPoolExecutor(2) as threads,
    ):
        loads = [threads.submit(process.call, _load_and_check, option) for process in (first, second)]
        for load in loads:
            load.result()
    _load_and_check(option)
