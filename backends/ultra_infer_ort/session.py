"""This module opens an ONNX Runtime session with an option's settings, on one of its providers."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import ultra_infer as ui
from ultra_infer.graph import nodes_of
from ultra_infer_ort import engine
from ultra_infer_ort.defects.passes import disabled_passes
from ultra_infer_ort.placement import with_node_names
from ultra_infer_ort.providers.provider import ExecutionProvider
from ultra_infer_ort.settings import OrtSettings

logger = logging.getLogger("ultra_infer.backends.ort")

_OPTIMISATION_LEVELS = {0: "ORT_DISABLE_ALL", 1: "ORT_ENABLE_BASIC", 2: "ORT_ENABLE_EXTENDED"}
_PARALLEL_EXECUTION = 1
_DEFAULT_INTER_OP_THREADS = 2

_KEEP_ACTIVATIONS_IN_FLOATS = "1"
"""The accuracy level of the products into which the optimiser fuses dequantised weights. Its own choice is int8."""


def open_session(
    graph: ui.Graph, option: ui.RuntimeOption, provider: ExecutionProvider, more_options: Mapping[str, str] = {}
) -> Any:
    """Return an `InferenceSession` for the graph, with `more_options` for its provider. Hold `provider.exclusive`."""
    session_options = _session_options(option)
    _fix_dimensions(session_options, graph, option)
    if not provider.is_default:
        graph = with_node_names(graph)
        session_options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if passes := disabled_passes(graph):
        session_options.add_session_config_entry("optimization.disable_specified_optimizers", ";".join(passes))
    if graph.path is None and graph.folder is not None:
        weights_folder = str(graph.folder)
        session_options.add_session_config_entry("session.model_external_initializers_file_folder_path", weights_folder)

    users_options = {name: str(value) for name, value in option.settings("ort", OrtSettings).provider_options.items()}
    provider_options = {**provider.prepare(graph), **more_options, **users_options}
    providers = provider.add_to(session_options, option.device_index, provider_options)

    model = str(graph.path) if graph.path else graph.serialize()
    session = _open_optimised_if_possible(model, session_options, providers)
    provider.check_started(session)
    return session


def _open_optimised_if_possible(model: str | bytes, session_options: Any, providers: list[Any] | None) -> Any:
    """Open a session. The optimiser fails on some valid graphs, so after a failure, try once more without it."""
    ort = engine.module()
    unoptimised = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return ort.InferenceSession(model, session_options, providers, enable_fallback=False)
    except Exception as error:  # The engine's errors have no public base class.
        if session_options.graph_optimization_level == unoptimised:
            raise
        session_options.graph_optimization_level = unoptimised
        try:
            session = ort.InferenceSession(model, session_options, providers, enable_fallback=False)
        except Exception:
            raise error from None
        logger.warning("ort runs this model without its optimiser, which failed on it: %s", error)
        return session


def output_infos(graph: ui.Graph, session: Any) -> list[ui.TensorInfo]:
    """Return the graph's outputs. One whose shape the model leaves out gets the shape that the engine inferred."""
    engine_shapes = {value.name: value.shape for value in session.get_outputs()}
    infos = []
    for info in graph.outputs:
        engine_shape = engine_shapes.get(info.name)
        # The engine gives an empty list both for a scalar and for an unknown rank.
        if info.shape is None and (engine_shape or _is_scalar(graph, info.name)):
            sizes = [size if isinstance(size, int) else -1 for size in engine_shape or ()]
            info = ui.TensorInfo(info.name, sizes, info.dtype)
        infos.append(info)
    return infos


def _is_scalar(graph: ui.Graph, name: str) -> bool:
    """Return whether ONNX's own inference finds that a node's output has no axes."""
    producer = next((node for node in nodes_of(graph) if name in node.proto.output), None)
    value_type = producer.type_of(name) if producer else None
    if value_type is None:
        return False
    return value_type.tensor_type.HasField("shape") and not value_type.tensor_type.shape.dim


def _session_options(option: ui.RuntimeOption) -> Any:
    """Return the engine's `SessionOptions` for logging, optimisation and threads."""
    ort = engine.module()
    settings = option.settings("ort", OrtSettings)
    options = ort.SessionOptions()
    options.log_severity_level = engine.LOG_ONLY_FATAL_ERRORS

    level = _OPTIMISATION_LEVELS.get(settings.graph_optimization_level, "ORT_ENABLE_ALL")
    if settings.plain:
        level = "ORT_DISABLE_ALL"
        # Repacked weights are a second copy of them, and pay off only over many calls.
        options.add_session_config_entry("session.disable_prepacking", "1")
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)

    if option.precision not in ("int8", "int4"):
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", _KEEP_ACTIVATIONS_IN_FLOATS)

    # Given a number of threads, the engine pins none of them, so all stay within the process's CPU affinity.
    options.intra_op_num_threads = option.threads or 0
    if settings.inter_op_num_threads > 0:
        options.inter_op_num_threads = settings.inter_op_num_threads
    else:
        options.inter_op_num_threads = _DEFAULT_INTER_OP_THREADS
    if settings.execution_mode == _PARALLEL_EXECUTION:
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL

    options.add_session_config_entry("session.intra_op.allow_spinning", "1" if settings.spinning else "0")
    # Threads that spin on after a call take the cores from preprocessing, and from other graphs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _fix_dimensions(session_options: Any, graph: ui.Graph, option: ui.RuntimeOption) -> None:
    """Tell the engine the size of each named input dimension that `option.shapes` limits to one size.

    The engine fixes a dimension by its name. Exporters reuse a name such as '?' for dimensions that are not equal,
    so a name that occurs more than once is left dynamic.
    """
    inputs = graph.model.graph.input
    name_counts = Counter(dim.dim_param for value in inputs for dim in value.type.tensor_type.shape.dim)
    for value in inputs:
        shape_range = option.shapes.get(value.name)
        if not shape_range:
            continue
        dims = value.type.tensor_type.shape.dim
        for dim, smallest, largest in zip(dims, shape_range.min, shape_range.max, strict=False):
            if smallest == largest and dim.dim_param and name_counts[dim.dim_param] == 1:
                session_options.add_free_dimension_override_by_name(dim.dim_param, smallest)
