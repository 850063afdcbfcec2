"""A deployment with its files found and converted, and no engine loaded yet."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from ultra_infer.core.cache import Cache
from ultra_infer.core.errors import ConfigError, suggest
from ultra_infer.core.option import USUAL_DEVICE, RuntimeOption
from ultra_infer.core.settings import SettingError, StrictModel, parse_settings
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.schema import Deployment, GraphSettings
from ultra_infer.deploy.sources import Source, locate, resolve
from ultra_infer.graph import is_quantised
from ultra_infer.models.decoder import DECODER
from ultra_infer.models.folder import ModelFolder
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.runtime.runtime import Trial
from ultra_infer.runtime.task import MAIN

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
    opened: ExitStack = field(default_factory=ExitStack)
    """What `open` has loaded, so that a task that fails halfway leaves nothing behind."""

    @property
    def settings(self) -> Deployment:
        return self.description.settings

    def options(self, schema: type[Options], defaults: Mapping[str, Any] | None = None) -> Options:
        return parse_settings(schema, {**(defaults or {}), **self.settings.options}, ("options",))

    def labels(self) -> list[str] | None:
        """Those that the deployment gives. Empty lines of a file are not labels."""
        if not isinstance(self.settings.labels, str):
            return self.settings.labels
        path = self.description.base("labels") / Path(self.settings.labels).expanduser()
        try:
            if path.stat().st_size > MAX_LABEL_BYTES:
                raise SettingError(("labels",), f"{path} is larger than the limit of {MAX_LABEL_BYTES:,} bytes")
            lines = path.read_text(encoding="utf-8-sig").split("\n")
        except OSError as error:
            raise SettingError(("labels",), f"cannot read {path}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise SettingError(("labels",), f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        return [line.strip() for line in lines if line.strip()]

    def expect_roles(self, *roles: str) -> None:
        for role in self.graphs:
            if role not in roles:
                raise SettingError(("graphs", role), f"the {self.task} task has no such graph. {suggest(role, roles)}")
        if missing := [role for role in roles if role not in self.graphs]:
            raise SettingError(("graphs",), f"the {self.task} task needs the graphs {', '.join(missing)}")

    def refuse(self, *keys: str) -> None:
        """Raises if one of these keys, which this task would not read, is set."""
        for key in keys:
            if key in self.settings.model_fields_set:
                raise SettingError((key,), f"the {self.task} task does not use this. Remove it, or set `task`.")

    def open(self, trials: "Mapping[str, Trial] | None" = None) -> GraphSet:
        return self.opened.enter_context(GraphSet(self.graphs, self.settings.residency, trials=trials))


def make_plan(description: Description, refresh: bool = False) -> Plan:
    """With `refresh`, a hub model's revision is looked up again."""
    top = description.settings
    cache = Cache(rebuild=top.rebuild)

    def source(settings: GraphSettings, *at: str) -> Source:
        with description.blaming(*at, "model"):
            if settings.model is None:
                raise ConfigError("this key is required")
            located = locate(settings.model, description.base(*at, "model"), settings.revision, cache, refresh)
            return resolve(located, settings.precision or top.precision, cache)

    # A converted model's decoder is the graph whose weights a precision changes.
    stored = top.graphs.get(DECODER, top).precision
    whole = source(top.model_copy(update={"precision": stored})) if top.model else Source({})
    paths = dict(whole.graphs)
    for role, settings in top.graphs.items():
        if settings.model or role not in paths:
            own = source(settings, "graphs", role).graphs
            paths[role] = own.get(role) or own.get(MAIN) or next(iter(own.values()))
    graphs = {role: _option(path, top, top.graphs.get(role, GraphSettings())) for role, path in paths.items()}
    if whole.weights_only:
        graphs = {role: _for_stored_weights(option) for role, option in graphs.items()}
    return Plan(description, top.task or whole.task or "tensor", graphs, whole.folder)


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
