"""Writing a deployment as a folder that runs offline on another machine."""

import json
import re
import shutil
import uuid
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ConfigError, UnsupportedError
from ultra_infer.base.importing import Code
from ultra_infer.base.progress import progress
from ultra_infer.base.schema_paths import map_paths
from ultra_infer.contract.option import VERIFY_FIRST, RuntimeOption
from ultra_infer.deploy.deployment import Deployment
from ultra_infer.deploy.description import FOLDER_FILE, Description
from ultra_infer.deploy.loading import check_deployment, load
from ultra_infer.deploy.nesting import INHERITED_KEYS
from ultra_infer.deploy.resolving import resolve
from ultra_infer.deploy.schema import VERSION
from ultra_infer.deploy.writing import shapes_as_yaml, steps_as_yaml, write_yaml
from ultra_infer.graph.splitting import split
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.model_file import files_of
from ultra_infer.runtime.signature import WEIGHT_DIGESTS

_KEPT_KEYS = {"residency", "prefetch", "program_cache", "dumps", "batch_size", "serve"}
"""The settings that are written as the deployment has them."""
_COPIED_FILES = {"labels": "labels.txt", "host_tensors": "host.safetensors"}
_RESERVED_NAMES = (FOLDER_FILE, "code", "uses", *_COPIED_FILES.values())
_LONGEST_STEM = 100


@dataclass(frozen=True)
class _Cut:
    """Which graph is cut into parts, and into how many."""

    owner: Deployment
    role: str
    parts: int


def export(description: Description, output: Path, parts: int = 1, role: str | None = None) -> list[Path]:
    """Write the folder, and return its graph files. `role` is the graph to cut into `parts`; else the largest."""
    output = output.absolute()
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise ConfigError(f"{output} exists already. Give a new or an empty folder.")
    deployment = resolve(description)
    check_deployment(deployment)
    cut = _choose_cut(deployment, role, parts) if parts > 1 else None

    scratch = output.with_name(f".{uuid.uuid4().hex}")
    try:
        with progress(f"Writing {output.name}"):
            graph_files = _write_folder(deployment, scratch, cut, inherited={})
        _check_that_it_loads(deployment, scratch)
        scratch.replace(output)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return [output / file.relative_to(scratch) for file in graph_files]


def _choose_cut(deployment: Deployment, role: str | None, parts: int) -> _Cut:
    owners = deployment.owners()
    candidates = [owners[deployment.find_role(role)]] if role else list(owners.values())
    cuts = [
        _Cut(owner, own_role, parts)
        for owner, own_role in candidates
        if owner.graphs[own_role].model_format == ".onnx" and own_role != owner.decoder_role
    ]
    if not cuts:
        raise UnsupportedError("only an ONNX graph can be cut into parts, and not a language model's decoder")
    return max(cuts, key=lambda cut: cut.owner.graphs[cut.role].graph().size)


def _check_that_it_loads(deployment: Deployment, folder: Path) -> None:
    """Load the new folder, unless it is for a device that this machine may lack. Its code is the user's own."""
    if all(option.snapshot().device == "cpu" for option in deployment.all_graphs().values()):
        load(folder, residency="on_demand", backend=None, trust_code=True).close()


def _write_folder(deployment: Deployment, folder: Path, cut: _Cut | None, inherited: dict[str, Any]) -> list[Path]:
    """Write one deployment, and those that it uses in folders below it. `inherited` is what its pipeline gives it."""
    folder.mkdir(parents=True)
    code_copier = _CodeCopier(folder)
    graphs = _write_graphs(deployment, folder, cut)
    graph_files = [folder / graph["model"] for graph in graphs.values()]

    values: dict[str, Any] = {"version": VERSION}
    if deployment.settings.name:
        values["name"] = deployment.settings.name
    values["task"] = _task_reference(deployment, len(graphs), code_copier)
    if graphs:
        values |= _take_shared_settings(graphs) | {"graphs": graphs}
    else:
        values |= deployment.settings.model_dump(mode="json", include=set(INHERITED_KEYS), exclude_unset=True)
    values |= _task_settings(deployment, folder, code_copier)

    passed_on = {key: values[key] for key in INHERITED_KEYS if key in values}
    stems = _StemNamer()
    for name, use in deployment.uses.items():
        use_folder = f"uses/{stems.stem_for(name)}"
        graph_files += _write_folder(use, folder / use_folder, cut, passed_on)
        # Naming the file, and not its folder, makes it as trusted as the pipeline's own file.
        values.setdefault("uses", {})[name] = f"{use_folder}/{FOLDER_FILE}"

    # What the pipeline passes on is not repeated, so that a flag on the pipeline still reaches this deployment.
    values = {key: value for key, value in values.items() if key not in inherited or inherited[key] != value}
    _write_overridden_defaults(inherited, deployment, values)
    write_yaml(folder / FOLDER_FILE, values)
    return graph_files


def _write_overridden_defaults(inherited: dict[str, Any], deployment: Deployment, values: dict[str, Any]) -> None:
    """Write a setting that is usually left out, such as `device: cpu`, where the pipeline passes on another value."""
    own_values = deployment.settings.model_dump(mode="json", include=set(inherited))
    for key, value in own_values.items():
        if key not in values and value != inherited[key]:
            values[key] = value


def _task_reference(deployment: Deployment, graph_count: int, code_copier: "_CodeCopier") -> str:
    task = deployment.task
    parts_class = task.cls.for_parts()
    if graph_count > 1 and parts_class is not task.cls:
        return parts_class.task
    return code_copier.copy(task.code)


def _write_graphs(deployment: Deployment, folder: Path, cut: _Cut | None) -> dict[str, dict[str, Any]]:
    """Write the graph files, and return the value of the key `graphs`."""
    stems = _StemNamer()
    graphs = {}
    for role, option in deployment.graphs.items():
        if option.model_format != ".onnx":
            path = folder / f"{stems.stem_for(role)}{option.model_format}"
            for source in files_of(Path(str(option.model))):
                shutil.copyfile(source, path.with_suffix(source.suffix.lower()))
            graphs[role] = _graph_settings(path, option)
            continue

        pieces = {role: option.graph()}
        if cut and cut.owner is deployment and cut.role == role:
            pieces = {f"{role}.{index}": part for index, part in enumerate(split(option.graph(), cut.parts))}
        for name, graph in pieces.items():
            path = folder / f"{stems.stem_for(name)}.onnx"
            inputs = {info.name for info in _save_graph(graph, path).inputs}
            shapes = {input_name: shape for input_name, shape in option.shapes.items() if input_name in inputs}
            graphs[name] = _graph_settings(path, replace(option, shapes=shapes))
    return graphs


def _save_graph(graph: Graph, path: Path) -> Graph:
    """Save a graph with the digests of its weight files in its metadata, so that its own digest covers them."""
    saved = graph.save(path)
    digests = {file.name: Cache().digest(file) for file in saved.weight_files}
    onnx.helper.set_model_props(saved.model, saved.metadata | {WEIGHT_DIGESTS: json.dumps(digests)})
    path.write_bytes(saved.serialize())
    return saved


def _graph_settings(path: Path, option: RuntimeOption) -> dict[str, Any]:
    """Return one graph's keys, without those that have their defaults."""
    settings = {
        "model": path.name,
        "sha256": Cache().digest(path),
        "backend": option.backend,
        "device": None if option.device == "cpu" else str(option.device),
        "precision": option.precision,
        "threads": option.threads,
        "backend_options": option.backend_options,
        "shapes": shapes_as_yaml(option.shapes),
        "defects": None if option.defects == "apply" else option.defects,
        "verify": None if option.verify == VERIFY_FIRST else option.verify,
        "fallback": list(option.fallback),
    }
    return {key: value for key, value in settings.items() if value}


def _take_shared_settings(graphs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Remove and return what all graphs share. At the top level, a flag such as --backend can override it."""
    first = next(iter(graphs.values()))
    shared = {
        key: value
        for key, value in first.items()
        if key not in ("model", "sha256") and all(graph.get(key) == value for graph in graphs.values())
    }
    for graph in graphs.values():
        for key in shared:
            del graph[key]
    return shared


def _task_settings(deployment: Deployment, folder: Path, code_copier: "_CodeCopier") -> dict[str, Any]:
    """Copy the files that the task reads, and return its keys."""
    if deployment.folder:
        for name in {*deployment.folder.side_files, *deployment.task_files()}:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(deployment.folder.path(name), folder / name)

    values = deployment.settings.model_dump(mode="json", include=_KEPT_KEYS, exclude_unset=True)
    copy_file = partial(_copy_option_file, folder)
    if deployment.preprocess is not None:
        values["preprocess"] = steps_as_yaml(deployment.preprocess, code_copier.copy, copy_file)
    options = map_paths(deployment.task.cls.Options, deployment.all_options(), copy_file)
    if options:
        values["options"] = options
    if deployment.labels is not None and (deployment.labels or deployment.settings.labels is not None):
        values["labels"] = deployment.labels

    for key, name in _COPIED_FILES.items():
        if isinstance(getattr(deployment.settings, key), str):
            shutil.copyfile(deployment.description.path(key), folder / name)
            values[key] = name
    return values


def _copy_option_file(folder: Path, key: str, source: Path) -> str:
    """Copy the file or folder that an option names, and return its new name. One that does not exist stays as it is."""
    if not source.exists():
        return str(source)
    stem = _safe_stem(key)
    name = f"{stem}{source.suffix}"
    copies = 1
    while name in _RESERVED_NAMES or (folder / name).exists():
        copies += 1
        name = f"{stem}-{copies}{source.suffix}"

    if not source.is_dir():
        shutil.copyfile(source, folder / name)
    elif folder.resolve().is_relative_to(source.resolve()):
        raise ConfigError(f"the option {key} names {source}, which is copied. Export to a place outside it.")
    else:
        shutil.copytree(source, folder / name)
    return name


def _safe_stem(name: str) -> str:
    """Return a name in lower case, with only characters that are safe in a file's name."""
    return re.sub(r"[^a-z0-9_.-]|^\.", "_", name.lower())[:_LONGEST_STEM]


class _StemNamer:
    """Gives each role a file name that is safe, and distinct on every file system."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def stem_for(self, name: str) -> str:
        stem = _safe_stem(name)
        if stem in self._taken:
            stem = f"{stem}-{len(self._taken)}"
        self._taken.add(stem)
        return stem


class _CodeCopier:
    """Copies a user's Python files into an exported folder, with the modules that they import from beside them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._targets: dict[Path, str] = {}

    def copy(self, code: Code) -> str:
        """Return how the folder's deploy.yaml names the code. Installed code is not copied."""
        if code.file is None:
            return code.name

        source_folder = code.file.parent
        new_target = f"code-{len(self._targets) + 1}" if self._targets else "code"
        target = self._targets.setdefault(source_folder, new_target)
        for file in code.source_files():
            copy = self._folder / target / file.relative_to(source_folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        return f"{target}/{code.file.name}:{code.name}"
