"""From a deployment's models and settings to a `RuntimeOption` for each of its graphs."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from ultra_infer.base.errors import ConfigError
from ultra_infer.contract.option import USUAL_DEVICE, VERIFY_FIRST, RuntimeOption
from ultra_infer.deploy.building import Model
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.schema import DeploymentSettings, GraphSettings, RoleSettings
from ultra_infer.graph import is_quantised
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.runtime.graph_set import parts_of
from ultra_infer.runtime.selection import candidates
from ultra_infer.sources import paddlex
from ultra_infer.sources.folder import ModelFolder


def assign_roles(description: Description, main_model: Model, models_by_role: Mapping[str, Model]) -> dict[str, Path]:
    """Return each graph's file by role: those of the top-level `model`, with those under `graphs` in their place."""
    files = dict(main_model.graph_files)
    for role in description.settings.graphs:
        if role not in models_by_role:
            if not parts_of(role, files):
                with description.origin.locating_errors("graphs", role, "model"):
                    raise ConfigError("this key is required")
            continue

        replacements = _graphs_for_role(role, models_by_role[role].graph_files)
        for name in parts_of(role, files):
            if name not in replacements:  # One of the same name keeps its place in a chain.
                del files[name]
        files |= replacements
    return files


def runtime_options(
    settings: DeploymentSettings, files: Mapping[str, Path], main_model: Model, folders: Mapping[str, ModelFolder]
) -> dict[str, RuntimeOption]:
    """Return how each graph will run. `folders` has the folder of each role that came with one."""
    options = {role: _runtime_option(path, settings, _role_settings(settings, role)) for role, path in files.items()}
    if settings.shapes and len(options) > 1:
        options = _distribute_shapes(options, settings.shapes.keys())
    if main_model.precision_is_of_weights:
        options = {role: _with_compute_precision(option) for role, option in options.items()}
    return {role: _with_paddlex_shapes(option, folders.get(role)) for role, option in options.items()}


def _graphs_for_role(role: str, files: Mapping[str, Path]) -> dict[str, Path]:
    """Return a model's graphs that serve this role. If none has its name, all of them become its parts."""
    names = parts_of(role, files) or list(files)
    if len(names) == 1:
        return {role: files[names[0]]}
    return {f"{role}.{index}": files[name] for index, name in enumerate(names)}


def _role_settings(settings: DeploymentSettings, role: str) -> GraphSettings:
    """Return what `graphs` says of a role. A part, such as `det.0`, also has the settings of `det`."""
    whole_role = role.rpartition(".")[0]
    values: dict[str, object] = {}
    for name in (whole_role, role):
        if name in settings.graphs:
            layer = settings.graphs[name]
            values |= {key: getattr(layer, key) for key in layer.model_fields_set}
    return RoleSettings().model_copy(update=values)


def _runtime_option(path: Path, deployment: DeploymentSettings, role: GraphSettings) -> RuntimeOption:
    return RuntimeOption(
        path,
        backend=role.backend or deployment.backend,
        device=role.device or deployment.device or USUAL_DEVICE,
        precision=role.precision or deployment.precision,
        threads=role.threads or deployment.threads,
        shapes=deployment.shapes | role.shapes,
        backend_options={
            backend: deployment.backend_options.get(backend, {}) | role.backend_options.get(backend, {})
            for backend in deployment.backend_options | role.backend_options
        },
        defects=role.defects or deployment.defects or "apply",
        rebuild=deployment.rebuild,
        verify=next(value for value in (role.verify, deployment.verify, VERIFY_FIRST) if value is not None),
        fallback=(deployment.fallback or []) if role.fallback is None else role.fallback,
    )


def _distribute_shapes(options: Mapping[str, RuntimeOption], top_level: Collection[str]) -> dict[str, RuntimeOption]:
    """Leave each graph only the top-level shapes of its own inputs. One that fits no graph stays, to be refused."""
    inputs = {}
    for role, option in options.items():
        if option.model_format == ".onnx":
            graph = replace(option).graph()  # The copy keeps the parsed weights out of the option.
            inputs[role] = {info.name for info in graph.inputs}
    claimed = {name for name in top_level if any(name in names for names in inputs.values())}

    distributed = dict(options)
    for role, names in inputs.items():
        of_others = claimed - names
        shapes = {name: shape for name, shape in options[role].shapes.items() if name not in of_others}
        distributed[role] = replace(options[role], shapes=shapes)
    return distributed


def _with_compute_precision(option: RuntimeOption) -> RuntimeOption:
    """Turn the precision of a model's stored weights into the one that its engine is asked to compute in."""
    option = option.snapshot()
    if is_quantised(option.graph()):  # With few bits in the weights, an engine may round the activations too.
        return replace(option, precision=option.precision or "int8")

    stays_in_floats = option.precision in ("int8", "int4")
    is_widened = option.precision == "fp16" and option.device_kind == "cpu"
    return replace(option, precision=None) if stays_in_floats or is_widened else option


def _with_paddlex_shapes(option: RuntimeOption, folder: ModelFolder | None) -> RuntimeOption:
    """Give a graph on an accelerator the shapes that its PaddleX folder lists for the backend, if it has none."""
    file = paddlex.read_inference_config(folder)
    if file is None or option.shapes or option.snapshot().device == "cpu":
        return option
    backend = candidates(option.snapshot())[0].name
    return replace(option, shapes={name: ShapeRange.parse(value) for name, value in file.shapes(backend).items()})
