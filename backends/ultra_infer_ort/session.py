"""From an option to a session that runs where it was asked to."""

from typing import Any, Literal

import pydantic

import ultra_infer as ui
from ultra_infer_ort import engine

_LEVELS = {0: "ORT_DISABLE_ALL", 1: "ORT_ENABLE_BASIC", 2: "ORT_ENABLE_EXTENDED"}
_FATAL_ONLY = 4  # Whatever it would print about a failure is in the exception too.


class Settings(pydantic.BaseModel):
    """`backend_options["ort"]`. As in FastDeploy, -1 leaves a choice to the engine."""

    graph_optimization_level: Literal[-1, 0, 1, 2, 3, 99] = -1
    inter_op_num_threads: int = pydantic.Field(-1, ge=-1, le=1024)
    execution_mode: Literal[-1, 0, 1] = -1
    """1 runs independent branches in parallel."""
    spinning: bool = True
    """Whether threads spin between the operators of one call, rather than sleep."""


def open_session(graph: ui.Graph, option: ui.RuntimeOption) -> Any:
    ort = engine.module()
    providers: list[Any] = [engine.CPU]
    if option.device_kind == "gpu":
        ort.preload_dlls()
        # TF32, which is on by default, keeps only 10 bits of an fp32 mantissa.
        providers.insert(0, (engine.CUDA, {"device_id": option.device_index, "use_tf32": 0}))
    options = _session_options(graph, option)
    if graph.path is None and graph.folder is not None:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(graph.folder))
    source = str(graph.path) if graph.path else graph.serialize()
    session = ort.InferenceSession(source, options, providers, enable_fallback=False)
    if option.device_kind == "gpu" and engine.CUDA not in session.get_providers():
        raise ui.BackendUnavailableError(
            "its CUDA provider did not start, and it would have run on the CPU. "
            "Install the CUDA and cuDNN libraries: pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    return session


def _session_options(graph: ui.Graph, option: ui.RuntimeOption) -> Any:
    ort, settings = engine.module(), option.settings("ort", Settings)
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # With a count given it pins no thread, so all stay within the process's CPU affinity.
    options.intra_op_num_threads = option.threads or 0
    options.inter_op_num_threads = settings.inter_op_num_threads if settings.inter_op_num_threads > 0 else 2
    if settings.execution_mode == 1:
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    level = _LEVELS.get(settings.graph_optimization_level, "ORT_ENABLE_ALL")
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(settings.spinning)))
    # Threads that spin on after a call take the cores from pre-processing, and from other graphs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for value in graph.model.graph.input:
        if shapes := option.shapes.get(value.name):
            for dim, low, high in zip(value.type.tensor_type.shape.dim, shapes.min, shapes.max, strict=False):
                if low == high and dim.dim_param and _uses(graph, dim.dim_param) == 1:
                    options.add_free_dimension_override_by_name(dim.dim_param, low)
    return options


def _uses(graph: ui.Graph, symbol: str) -> int:
    """Exporters reuse a name such as '?' for dimensions that are not equal."""
    return sum(dim.dim_param == symbol for v in graph.model.graph.input for dim in v.type.tensor_type.shape.dim)
