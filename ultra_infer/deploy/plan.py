"""A deployment with its files found and converted, and no engine loaded yet."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ConfigError, ModelError, suggest
from ultra_infer.base.settings import SettingError, StrictModel, parse_settings
from ultra_infer.contract.option import USUAL_DEVICE, RuntimeOption
from ultra_infer.deploy.description import FOLDER_FILE, Description, describe
from ultra_infer.deploy.schema import Deployment, GraphSettings, RoleSettings
from ultra_infer.deploy.sources import Source, local_path, locate, resolve
from ultra_infer.graph import is_quantised
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.nn import DECODER
from ultra_infer.runtime.graph_set import GraphSet, parts_of
from ultra_infer.runtime.selection import candidates
from ultra_infer.runtime.signature import Expected, report_missing
from ultra_infer.sources import paddlex
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.sentence_transformers import embed_options
from ultra_infer.tasks.task import MAIN

Options = TypeVar("Options", bound=StrictModel)

MAX_LABEL_BYTES = 2**24


@dataclass(frozen=True)
class Plan:
    """What a task is built from."""

    description: Description
    task: str
    graphs: Mapping[str, RuntimeOption]
    """By role."""
    folder: ModelFolder | None
    """Where the model's own configs are, if it came with any."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The `labels`, `options` and `preprocess` that the model states."""
    built: bool = False
    """Whether its graphs are built from a checkpoint, and so could be built in another precision."""
    opened: ExitStack = field(default_factory=ExitStack)
    """What `open` has loaded, so that a task that fails halfway leaves nothing behind."""

    @property
    def settings(self) -> Deployment:
        return self.description.settings

    def options(self, schema: type[Options], defaults: Mapping[str, Any] | None = None) -> Options:
        stated = {key: value for key, value in self.defaults.get("options", {}).items() if key in schema.model_fields}
        return parse_settings(schema, {**(defaults or {}), **stated, **self.settings.options}, ("options",))

    def labels(self, trim: str | None = None) -> list[str] | None:
        """Empty lines of a file are not labels. `trim` is what is stripped from a line: by default, whitespace."""
        if not isinstance(self.settings.labels, str):
            return self.defaults.get("labels") if self.settings.labels is None else self.settings.labels
        path = self.description.path("labels")
        try:
            if path.stat().st_size > MAX_LABEL_BYTES:
                raise SettingError(("labels",), f"{path} is larger than the limit of {MAX_LABEL_BYTES:,} bytes")
            lines = path.read_text(encoding="utf-8-sig").split("\n")
        except OSError as error:
            raise SettingError(("labels",), f"cannot read {path}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise SettingError(("labels",), f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        return [line.strip(trim) for line in lines if line.strip(trim)]

    def config(self, *names: str) -> dict[str, Any]:
        """The first of these JSON files that the model has, or nothing."""
        return next((self.folder.json(name) for name in names if self.folder and name in self.folder), {})

    def required_folder(self) -> ModelFolder:
        if self.folder is None:
            raise ModelError(f"there is no tokenizer.json beside {next(iter(self.graphs.values())).model!s}")
        return self.folder

    def shapes(self) -> dict[str, ShapeRange]:
        return {name: shapes for option in self.graphs.values() for name, shapes in option.shapes.items()}

    def has(self, role: str) -> bool:
        return bool(parts_of(role, self.graphs))

    def expect_roles(self, *roles: str, optional: Sequence[str] = ()) -> None:
        known = [*roles, *optional]
        for role in self.graphs:
            if not any(role in parts_of(one, self.graphs) for one in known):
                raise SettingError(("graphs", role), f"the {self.task} task has no such graph. {suggest(role, known)}")
        if missing := [role for role in roles if not self.has(role)]:
            raise SettingError(("graphs",), f"the {self.task} task needs the graphs {', '.join(missing)}")

    def refuse(self, *keys: str) -> None:
        """Raises if one of these keys, which this task would not read, is set."""
        for key in keys:
            if key in self.settings.model_fields_set:
                raise SettingError((key,), f"the {self.task} task does not use this. Remove it, or set `task`.")

    def open(self) -> GraphSet:
        """Checked, but not loaded."""
        top = self.settings
        expected = {role: own.model_dump(include=set(Expected.model_fields)) for role, own in top.graphs.items()}
        graphs = GraphSet(
            self.graphs,
            top.residency,
            prefetch=dict(top.prefetch),
            program_cache=top.program_cache,
            host_tensors=top.host_tensors and self.description.path("host_tensors"),
            dumps=top.dumps,
            expected={role: one for role, one in expected.items() if any(one.values())},
            lazy=True,
        )
        return self.opened.enter_context(graphs)


def make_plan(description: Description, refresh: bool = False) -> Plan:
    """With `refresh`, a hub model's revision is looked up again."""
    top = description.settings
    cache = Cache(rebuild=top.rebuild)
    _check_files(description)

    def source(settings: GraphSettings, *at: str) -> Source:
        with description.blaming(*at, "model"):
            if settings.model is None:
                raise ConfigError("this key is required")
            located = locate(settings.model, description.base(*at, "model"), settings.revision, cache, refresh)
            if isinstance(located, ModelFolder) and FOLDER_FILE in located and located.root != description.home:
                inner = make_plan(describe(located.root, {"rebuild": top.rebuild}))
                files = {role: Path(str(option.model)) for role, option in inner.graphs.items()}
                steps = inner.settings.model_dump(mode="json", exclude_unset=True, include={"preprocess"})
                options = inner.defaults.get("options", {}) | inner.settings.options
                stated = {"labels": inner.labels(trim="" if inner.task == "ocr" else None), "options": options, **steps}
                return Source(files, inner.folder, inner.task, inner.task == "generate", stated)
            return resolve(located, settings.precision or top.precision, cache)

    # A converted model's decoder is the graph whose weights a precision changes.
    stored = top.graphs.get(DECODER, top).precision
    whole = source(top.model_copy(update={"precision": stored})) if top.model else Source({})
    paths, folders = dict(whole.graphs), {MAIN: whole.folder}
    for role, settings in top.graphs.items():
        if settings.model or not parts_of(role, paths):
            own = source(settings, "graphs", role)
            standing = _standing_for(role, own.graphs)
            replaced = set(parts_of(role, paths)) - standing.keys()  # One of the same name keeps its place in a chain.
            paths = {name: path for name, path in paths.items() if name not in replaced} | standing
            folders[role] = own.folder
    graphs = {role: _option(path, top, _own(top, role)) for role, path in paths.items()}
    if top.shapes and len(graphs) > 1:
        graphs = _sharing_shapes(graphs, top.shapes)
    if whole.weights_only:
        graphs = {role: _for_stored_weights(option) for role, option in graphs.items()}
    task = top.task or whole.task or ("tensor" if parts_of(MAIN, graphs) == list(graphs) else "chain")
    folder = whole.folder or folders[MAIN] or _folder_beside(description, task, next(iter(paths.values())))
    defaults = whole.defaults or ({"options": embed_options(folder, cache)} if task == "embed" and folder else {})
    for role, place in (folders | {MAIN: folder}).items():
        if place and paddlex.FILE in place:
            stated = paddlex.ModelFile(place.path(paddlex.FILE))
            defaults = stated.defaults() if role in (MAIN, "rec") and not whole.defaults else defaults
            if (option := graphs.get(role)) and not option.shapes and option.snapshot().device != "cpu":
                shapes = stated.shapes(candidates(option.snapshot())[0].name)
                option.shapes = {name: ShapeRange.parse(value) for name, value in shapes.items()}
    return Plan(description, task, graphs, folder, defaults, whole.built)


def _check_files(description: Description) -> None:
    """Before anything is downloaded or converted. One file alone is reported where it is used, with its line."""
    top = description.settings
    models = {("model",): top.model} | {("graphs", role, "model"): own.model for role, own in top.graphs.items()}
    paths = [local_path(model, description.base(*key)) for key, model in models.items() if model]
    paths += [description.path(key) for key in ("labels", "host_tensors") if isinstance(getattr(top, key), str)]
    if len(missing := {path: None for path in paths if path and not path.exists()}) > 1:
        report_missing(missing)


def _standing_for(role: str, graphs: Mapping[str, Path]) -> dict[str, Path]:
    """Of a source's graphs, the one of that role or its parts; or else all, as the role's parts."""
    names = parts_of(role, graphs) or list(graphs)
    return {f"{role}.{index}" if len(names) > 1 else role: graphs[name] for index, name in enumerate(names)}


def _own(top: Deployment, role: str) -> GraphSettings:
    """A part's settings, over those of the role that it stands in for."""
    layers = [top.graphs[name] for name in (role.rpartition(".")[0], role) if name in top.graphs]
    given = {key: getattr(layer, key) for layer in layers for key in layer.model_fields_set}
    return RoleSettings().model_copy(update=given)


def _folder_beside(description: Description, task: str, model: Path) -> ModelFolder | None:
    """A folder's own deployment file lies beside its configs. So does a model file, or in a folder below them."""
    if description.home and not description.settings.model:
        return ModelFolder(description.home)
    if task in ("generate", "embed"):
        return next((ModelFolder(up) for up in model.parents[:2] if (up / "tokenizer.json").is_file()), None)
    return None


def _sharing_shapes(graphs: Mapping[str, RuntimeOption], shared: Mapping[str, object]) -> dict[str, RuntimeOption]:
    """Each graph gets the top-level shapes of its own inputs. One that is nobody's stays, to be refused."""
    inputs = {
        role: {i.name for i in replace(one).graph().inputs}
        for role, one in graphs.items()
        if one.model_format == ".onnx"
    }
    taken = shared.keys() & set[str]().union(*inputs.values())
    return {
        role: replace(one, shapes={n: s for n, s in one.shapes.items() if n not in taken - inputs.get(role, taken)})
        for role, one in graphs.items()
    }


def _for_stored_weights(option: RuntimeOption) -> RuntimeOption:
    """With few bits in the weights, an engine may round the activations too. A CPU widens fp16 weights to compute."""
    option = option.snapshot()
    if is_quantised(option.graph()):
        return replace(option, precision=option.precision or "int8")
    widened = option.precision in ("int8", "int4") or (option.precision == "fp16" and option.device_kind == "cpu")
    return replace(option, precision=None) if widened else option


def _option(path: Path, top: Deployment, own: GraphSettings) -> RuntimeOption:
    return RuntimeOption(
        path,
        backend=own.backend or top.backend,
        device=own.device or top.device or USUAL_DEVICE,
        precision=own.precision or top.precision,
        threads=own.threads or top.threads,
        shapes=top.shapes | own.shapes,
        backend_options={
            name: top.backend_options.get(name, {}) | own.backend_options.get(name, {})
            for name in top.backend_options | own.backend_options
        },
        defects=own.defects or top.defects or "apply",
        rebuild=top.rebuild,
    )
