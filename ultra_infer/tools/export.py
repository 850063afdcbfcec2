"""A deployment as a folder that runs offline on another machine."""

import json
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import yaml

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ConfigError, UnsupportedError, suggest
from ultra_infer.base.progress import progress
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.contract.state import StateSpec
from ultra_infer.deploy.description import FOLDER_FILE, Description, describe
from ultra_infer.deploy.loading import open_task
from ultra_infer.deploy.plan import Plan, make_plan
from ultra_infer.deploy.schema import VERSION
from ultra_infer.graph.splitting import split
from ultra_infer.ir.graph import Graph
from ultra_infer.runtime.signature import WEIGHT_DIGESTS

_KEPT = ("residency", "prefetch", "program_cache", "dumps", "batch_size", "preprocess", "serve")


def export(description: Description, output: Path, parts: int = 1, role: str | None = None) -> list[Path]:
    """Returns the graphs' files. `role` is the graph to cut into `parts`; else the largest that can be cut."""
    output = output.absolute()
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise ConfigError(f"{output} exists already. Give a new or an empty folder.")
    plan = make_plan(description)
    with description.blaming(), plan.open():
        chosen = _to_split(plan, role) if parts > 1 else None
    (scratch := output.with_name(f".{uuid.uuid4().hex}")).mkdir(parents=True)
    try:
        with progress(f"Writing {output.name}"):
            graphs = dict(_write_graphs(plan, scratch, parts, chosen))
            write_yaml(scratch / FOLDER_FILE, _write_rest(plan, scratch, graphs))
        if all(option.snapshot().device == "cpu" for option in plan.graphs.values()):
            unloaded = {"residency": "on_demand", "backend": None}
            open_task(describe(scratch, unloaded)).close()  # What does not load is not handed over.
        scratch.replace(output)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return [output / graph["model"] for graph in graphs.values()]


def write_yaml(path: Path, values: Mapping[str, Any]) -> None:
    style = None if any(isinstance(value, dict | list) for value in values.values()) else False  # Never all one line.
    path.write_text(yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=style), "utf-8")


def runtime_settings(option: RuntimeOption) -> dict[str, Any]:
    """As a deployment's keys, without those that have their defaults."""
    shapes = {name: {key: list(shape) for key, shape in vars(one).items()} for name, one in option.shapes.items()}
    found = {key: getattr(option, key) for key in ("backend", "device", "precision", "threads", "backend_options")}
    found |= {"device": str(option.device), "shapes": shapes, "defects": option.defects}
    return {key: value for key, value in found.items() if value and value not in ("cpu", "apply")}


def _to_split(plan: Plan, role: str | None) -> str:
    if role is not None and role not in plan.graphs:
        raise ConfigError(f"there is no graph {role!r}. {suggest(role, plan.graphs)}")
    sizes = {
        name: option.graph().size
        for name, option in plan.graphs.items()
        if role in (None, name) and option.model_format == ".onnx" and not _holds_state(plan, option.graph())
    }
    if not sizes:
        raise UnsupportedError("only an ONNX graph can be cut into parts, and not a language model's decoder")
    return max(sizes, key=sizes.__getitem__)


def _holds_state(plan: Plan, graph: Graph) -> bool:
    return plan.task == "generate" and (len(plan.graphs) == 1 or StateSpec.from_metadata(graph.metadata) is not None)


def _write_graphs(plan: Plan, folder: Path, parts: int, chosen: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    taken: set[str] = set()
    for role, option in plan.graphs.items():
        pieces: dict[str, Graph | None] = {role: option.graph() if option.model_format == ".onnx" else None}
        if role == chosen:
            pieces = {f"{role}.{index}": part for index, part in enumerate(split(option.graph(), parts))}
        for name, graph in pieces.items():
            stem = re.sub(r"[^a-z0-9_.-]|^\.", "_", name.lower())[:100]
            taken.add(stem := f"{stem}-{len(taken)}" if stem in taken else stem)
            path, settings = folder / f"{stem}{option.model_format}", runtime_settings(option)
            if graph is None:
                for source in {Path(str(option.model)), Path(str(option.model)).with_suffix(".bin")}:
                    if source.is_file():
                        shutil.copyfile(source, path.with_suffix(source.suffix.lower()))
            else:
                own = {info.name for info in _saved(graph, path).inputs}
                settings["shapes"] = {key: value for key, value in settings.get("shapes", {}).items() if key in own}
            settings = {"model": path.name, "sha256": Cache().digest(path), **settings}
            yield name, {key: value for key, value in settings.items() if value}


def _saved(graph: Graph, path: Path) -> Graph:
    saved = graph.save(path)
    digests = {file.name: Cache().digest(file) for file in saved.weight_files}
    onnx.helper.set_model_props(saved.model, saved.metadata | {WEIGHT_DIGESTS: json.dumps(digests)})
    path.write_bytes(saved.serialize())
    return saved


def _write_rest(plan: Plan, folder: Path, graphs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    top = plan.settings
    for name in plan.folder.side_files if plan.folder else ():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(plan.required_folder().path(name), folder / name)
    task = "chain" if plan.task == "tensor" and len(graphs) > 1 else plan.task
    values: dict[str, Any] = {"version": VERSION, **({"name": top.name} if top.name else {}), "task": task}
    # What all graphs share goes to the top, where a flag such as --backend overrides it.
    for key, value in list(next(iter(graphs.values())).items()):
        if key not in ("model", "sha256") and all(one.get(key) == value for one in graphs.values()):
            values[key] = value
            graphs = {role: {k: v for k, v in one.items() if k != key} for role, one in graphs.items()}
    values |= {"graphs": graphs} | {key: plan.defaults[key] for key in ("preprocess",) if plan.defaults.get(key)}
    values |= top.model_dump(mode="json", include=set(_KEPT), exclude_unset=True)
    if options := plan.defaults.get("options", {}) | top.options:
        values["options"] = options
    if isinstance(top.labels, list) or (top.labels is None and plan.labels()):
        values["labels"] = plan.labels()
    for key, name in (("labels", "labels.txt"), ("host_tensors", "host.safetensors")):
        if isinstance(getattr(top, key), str):
            values[key] = Path(shutil.copyfile(plan.description.path(key), folder / name)).name
    if font := options.get("font"):
        source = plan.description.base("options", "font") / Path(font).expanduser()
        options["font"] = Path(shutil.copyfile(source, folder / f"font{source.suffix}")).name
    return values
