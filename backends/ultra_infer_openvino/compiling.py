"""From an option to a compiled model that computes in the precision that was asked for."""

import logging
from collections.abc import Callable
from typing import Any, Literal

import pydantic

import ultra_infer as ui
from ultra_infer.graph import float_precision
from ultra_infer_openvino import engine
from ultra_infer_openvino.dtypes import PRECISIONS

logger = logging.getLogger("ultra_infer.backends.openvino")

_CACHED_KERNELS = 300
"""It keeps kernels for each input shape that it has seen, by default up to 5,000."""

_IN_CALLING_THREAD = {"NUM_STREAMS": "0"}
"""With no streams, a call runs on the caller's thread alone, and its errors are raised."""


class Settings(pydantic.BaseModel):
    """`backend_options["openvino"]`."""

    num_streams: int | None = pydantic.Field(None, ge=-1, le=1024)
    """How many calls run at once, each on its share of the threads. -1 leaves it to the engine."""
    hint: Literal["UNDEFINED", "LATENCY", "THROUGHPUT", "CUMULATIVE_THROUGHPUT"] = "LATENCY"

    @pydantic.field_validator("hint", mode="before")
    @classmethod
    def _upper(cls, value: object) -> str:
        return str(value).upper()


def properties(option: ui.RuntimeOption, only_logits: bool = False) -> dict[str, Any]:
    settings = option.settings("openvino", Settings)
    found: dict[str, Any] = {
        # Left alone, it computes in bf16 or fp16 wherever the device has them.
        "INFERENCE_PRECISION_HINT": PRECISIONS[_compute_type(option)],
        "PERFORMANCE_HINT": "THROUGHPUT" if "THROUGHPUT" in settings.hint else "LATENCY",
    }
    if settings.num_streams:
        found["NUM_STREAMS"] = "AUTO" if settings.num_streams == -1 else str(settings.num_streams)
    if option.device_kind == "cpu":
        found["INFERENCE_NUM_THREADS"] = option.threads or 0
        found["ENABLE_CPU_PINNING"] = False  # Several processes would all pin themselves to the first cores.
        found["CPU_RUNTIME_CACHE_CAPACITY"] = _CACHED_KERNELS
        if option.precision not in ("int8", "int4"):
            # Both quantise what the model did not ask to have quantised.
            found["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
            found["KV_CACHE_PRECISION"] = found["INFERENCE_PRECISION_HINT"]
        elif only_logits and "bf16" in engine.probe().devices["cpu"].precisions:
            # Its activations are rounded to 8 bits in any case, and attention over a long prompt takes half the time.
            found["INFERENCE_PRECISION_HINT"] = PRECISIONS["bf16"]
    return found


def _compute_type(option: ui.RuntimeOption) -> str:
    if option.precision in PRECISIONS:
        return option.precision
    offered = engine.probe().devices[option.device_kind].precisions
    stored = float_precision(option.graph()) if option.model_format == ".onnx" else "fp32"
    if "fp32" in offered:
        return stored if stored in offered and option.device_kind != "cpu" else "fp32"
    if stored != "fp16" and option.precision is None:
        raise ui.UnsupportedError(
            f"this {option.device_kind} computes only in fp16, and the model is {stored}. "
            "Set precision to fp16 to accept that."
        )
    return "fp16"


def compile_model(read: Callable[[], Any], option: ui.RuntimeOption, only_logits: bool = False) -> Any:
    """`read` is not called if the program is cached. `only_logits` marks a decoder that has no sampler in it."""
    core, config = engine.core(), properties(option, only_logits)
    device = engine.device_name(option.device_kind, option.device_index)
    # On a CPU, compiling takes no longer than reading a program back, which holds all the weights again.
    if option.device_kind == "cpu":
        return _compile_for_cpu(read(), device, config)
    if not option.program_cache:
        return core.compile_model(read(), device, config)
    probe, cache = engine.probe(), option.cache()
    key = [option.cache_key(), probe.version, probe.devices[option.device_kind].hardware]
    if folder := cache.find("openvino", key):
        try:
            return core.import_model((folder / "program.blob").read_bytes(), device, config)
        except RuntimeError as error:  # A new driver refuses the old one's programs.
            logger.info("compiling again, because the cached program does not load: %s", error)
            cache.discard("openvino", key)
    cache.refuse_if_prepared("the compiled program")
    compiled = core.compile_model(read(), device, config)
    if cache.writable:
        program = compiled.export_model().getbuffer()
        cache.folder("openvino", key, lambda new: (new / "program.blob").write_bytes(program), device)
    return compiled


def _compile_for_cpu(model: Any, device: str, config: dict[str, Any]) -> Any:
    """Compile the model, but never to one stream of one thread.

    For that setting the CPU plugin takes a shortcut that swallows errors. A call that fails returns the outputs of
    the call before it, and stays queued, to be run again later on a request that may have been freed.
    """
    core = engine.core()
    if config["INFERENCE_NUM_THREADS"] != 1:
        compiled = core.compile_model(model, device, config)
        # The plugin uses fewer threads than it was offered if it finds fewer cores.
        if compiled.get_property("INFERENCE_NUM_THREADS") != 1:
            return compiled
        del compiled  # Its memory is freed before the second attempt.
    return core.compile_model(model, device, config | _IN_CALLING_THREAD)
