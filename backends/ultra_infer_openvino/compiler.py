"""This module compiles an OpenVINO model, so that it computes in the precision that the option asks for."""

import logging
from collections.abc import Callable
from typing import Any

import ultra_infer as ui
from ultra_infer.graph import float_precision
from ultra_infer_openvino import engine
from ultra_infer_openvino.dtypes import PRECISIONS
from ultra_infer_openvino.settings import OpenVinoSettings

logger = logging.getLogger("ultra_infer.backends.openvino")

_MAX_CACHED_KERNELS = 300
"""The CPU plugin keeps kernels for each input shape that it has seen, by default up to 5,000."""

_IN_CALLING_THREAD = {"NUM_STREAMS": "0"}
"""With no streams, a call runs on the caller's thread alone, and its errors are raised."""

_CACHE_KIND = "openvino"
_PROGRAM_FILE = "program.blob"


def compile_model(read_model: Callable[[], Any], option: ui.RuntimeOption, only_logits: bool = False) -> Any:
    """Return a `CompiledModel` for the option's device. `read_model` is not called if the program is in the cache.

    `only_logits` marks a decoder that has no sampler inside it.
    """
    core = engine.core()
    properties = _properties(option, only_logits)
    device = engine.device_name(option.device_kind, option.device_index)
    if option.device_kind == "cpu":
        # It is never cached: compiling takes no longer than reading a program back, which holds all the weights again.
        return _compile_for_cpu(read_model(), device, properties)
    if option.program_cache:
        return _compile_with_cache(read_model, device, properties, option)
    return core.compile_model(read_model(), device, properties)


def _compile_for_cpu(model: Any, device: str, properties: dict[str, Any]) -> Any:
    """Compile the model, but never to one stream of one thread.

    For that setting the CPU plugin takes a shortcut that swallows errors. A call that fails returns the outputs of
    the call before it, and stays queued, to be run again later on a request that may have been freed.
    """
    core = engine.core()
    if properties["INFERENCE_NUM_THREADS"] != 1:
        compiled_model = core.compile_model(model, device, properties)
        # The plugin uses fewer threads than it was offered if it finds fewer cores.
        if compiled_model.get_property("INFERENCE_NUM_THREADS") != 1:
            return compiled_model
        del compiled_model  # Its memory is freed before the second attempt.
    return core.compile_model(model, device, properties | _IN_CALLING_THREAD)


def _compile_with_cache(
    read_model: Callable[[], Any], device: str, properties: dict[str, Any], option: ui.RuntimeOption
) -> Any:
    """Load the compiled program from the cache. If it is not there or does not load, compile it and store it."""
    core = engine.core()
    probe = engine.probe()
    cache = option.cache()
    key = [option.cache_key(), probe.version, probe.devices[option.device_kind].hardware]

    cached_folder = cache.find(_CACHE_KIND, key)
    if cached_folder:
        try:
            return core.import_model((cached_folder / _PROGRAM_FILE).read_bytes(), device, properties)
        except RuntimeError as error:  # A new driver refuses the old one's programs.
            logger.info("compiling again, because the cached program does not load: %s", error)
            cache.discard(_CACHE_KIND, key)

    cache.refuse_if_prepared("the compiled program")
    compiled_model = core.compile_model(read_model(), device, properties)
    if cache.writable:
        program = compiled_model.export_model().getbuffer()
        cache.folder(_CACHE_KIND, key, lambda folder: (folder / _PROGRAM_FILE).write_bytes(program), device)
    return compiled_model


def _properties(option: ui.RuntimeOption, only_logits: bool) -> dict[str, Any]:
    """Translate the option into the properties that the engine compiles with."""
    settings = option.settings("openvino", OpenVinoSettings)
    compute_type = PRECISIONS[_compute_precision(option)]
    properties: dict[str, Any] = {
        # Left alone, the engine computes in bf16 or fp16 wherever the device has them.
        "INFERENCE_PRECISION_HINT": compute_type,
        "PERFORMANCE_HINT": "THROUGHPUT" if "THROUGHPUT" in settings.hint else "LATENCY",
    }
    if settings.num_streams:
        properties["NUM_STREAMS"] = "AUTO" if settings.num_streams == -1 else str(settings.num_streams)
    if option.device_kind == "cpu":
        properties |= _cpu_properties(option, compute_type, only_logits)
    return properties


def _cpu_properties(option: ui.RuntimeOption, compute_type: str, only_logits: bool) -> dict[str, Any]:
    properties: dict[str, Any] = {
        "INFERENCE_NUM_THREADS": option.threads or 0,
        "ENABLE_CPU_PINNING": False,  # Several processes would all pin themselves to the first cores.
        "CPU_RUNTIME_CACHE_CAPACITY": _MAX_CACHED_KERNELS,
    }
    if option.precision not in ("int8", "int4"):
        # By default the engine quantises activations and the KV cache, though the model did not ask for that.
        properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
        properties["KV_CACHE_PRECISION"] = compute_type
    elif only_logits and "bf16" in engine.probe().devices["cpu"].precisions:
        # The activations are rounded to 8 bits in any case, and attention over a long prompt takes half the time.
        properties["INFERENCE_PRECISION_HINT"] = PRECISIONS["bf16"]
    return properties


def _compute_precision(option: ui.RuntimeOption) -> str:
    """Return the float precision to compute in: the one that was asked for, or else one that loses nothing."""
    if option.precision in PRECISIONS:
        return option.precision
    device_precisions = engine.probe().devices[option.device_kind].precisions
    model_precision = float_precision(option.graph()) if option.model_format == ".onnx" else "fp32"
    if "fp32" in device_precisions:
        if option.device_kind != "cpu" and model_precision in device_precisions:
            return model_precision
        return "fp32"
    if model_precision != "fp16" and option.precision is None:
        raise ui.UnsupportedError(
            f"this {option.device_kind} computes only in fp16, and the model is {model_precision}. "
            "Set precision to fp16 to accept that."
        )
    return "fp16"
