"""Model files and the cache, as they are found in the field."""

import contextlib
import dataclasses
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError
from ultra_infer.conformance.contract.subject import Subject, case, refusing, require_scales, scaling
from ultra_infer.conformance.worker import Worker
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.graph import Graph
from ultra_infer.runtime.runtime import Runtime


def _with_external_weights(subject: Subject) -> Path:
    return Graph(scaling(3)).save(subject.folder / "inner" / "model.onnx").file()


@case(required=True)
def bytes_load_like_a_file(subject: Subject) -> None:
    with Runtime(dataclasses.replace(subject.option, model=scaling(2, 8).SerializeToString())) as runtime:
        require_scales(runtime, 2, "a wrong result from a model given as bytes")


@case(required=True)
def any_path_loads(subject: Subject) -> None:
    path = Graph(scaling(2)).save(subject.folder / "mes modèles 模型" / "a b é.onnx").file()
    require_scales(subject.load(path), 2, "a wrong result from a path with spaces and accents")


@case()
def external_weights_load_from_any_directory(subject: Subject) -> None:
    path = _with_external_weights(subject)
    with contextlib.chdir(subject.folder):
        runtime = subject.load(path.relative_to(subject.folder))
    require_scales(runtime, 3, "a wrong result with external weights")


@case(required=True)
def missing_weights_are_named(subject: Subject) -> None:
    path = _with_external_weights(subject)
    path.with_name("model.onnx.data").unlink()
    with refusing(ModelError, "a model without its weights file", ["model.onnx.data"]):
        subject.load(path)


@case(required=True)
def weights_outside_the_folder_are_refused(subject: Subject) -> None:
    path = _with_external_weights(subject)
    model = Graph.load(path).copy_model()
    path.with_name("model.onnx.data").rename(subject.folder / "outer.data")
    model.graph.initializer[0].external_data[0].value = "../outer.data"
    with refusing(ModelError, "weights outside the model's folder", ["outside"]):
        subject.load(subject.save(model, "inner/model.onnx"))


@case(required=True)
def what_is_not_a_model_is_named(subject: Subject) -> None:
    whole = scaling(2, 8).SerializeToString()
    with zipfile.ZipFile(subject.folder / "model.pt", "w") as archive:
        archive.writestr("data.pkl", b"")
    for name, data, says in (
        ("empty.onnx", b"", "empty"),
        ("pointer.onnx", b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("half.onnx", whole[: len(whole) // 2], "truncated"),
        ("model.pt", (subject.folder / "model.pt").read_bytes(), "PyTorch"),
    ):
        (subject.folder / name).write_bytes(data)
        with refusing(ModelError, f"the file {name}", [name, says]):
            subject.load(subject.folder / name)


@case(required=True)
def a_replaced_model_is_read_again(subject: Subject) -> None:
    path = subject.save(scaling(2), "model.onnx")
    before = path.stat()
    with subject.load(path) as runtime:
        require_scales(runtime, 2, "a wrong result")
    subject.save(scaling(3), "model.onnx")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    require_scales(subject.load(path), 3, "a stale cache entry was used for a model of the same name, size and date")


@case(required=True)
def a_truncated_cache_entry_is_rebuilt(subject: Subject) -> None:
    path = subject.save(scaling(2))
    for keep_manifests in (True, False):
        with subject.load(path) as runtime:
            require_scales(runtime, 2, "a wrong result")
        for file in Cache().root.rglob("*"):
            if file.is_file() and not (keep_manifests and file.name.startswith(".")):
                os.truncate(file, file.stat().st_size // 2)
        with subject.load(path) as runtime:
            require_scales(runtime, 2, "a damaged cache entry was used")


@case(required=True)
def a_cache_that_cannot_be_written_is_no_obstacle(subject: Subject) -> None:
    path = subject.save(scaling(2))
    os.environ["ULTRA_INFER_CACHE"] = str(path / "cache")  # Even root cannot make a folder inside a file.
    require_scales(subject.load(path), 2, "a wrong result without a cache")


def load_and_check(option: RuntimeOption) -> None:
    with Runtime(option) as runtime:
        require_scales(runtime, 2, "a wrong result while another process filled the cache")


@case(required=True)
def two_processes_fill_the_cache_at_once(subject: Subject) -> None:
    option = dataclasses.replace(subject.option, model=subject.save(scaling(2)))
    with Worker(300) as one, Worker(300) as other, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda worker: worker.call(load_and_check, option), (one, other)))
    load_and_check(option)
