"""FastDeploy's `ort_option`, `openvino_option` and `trt_option`.

Each is a view of a `RuntimeOption` and stores nothing itself. Its attributes are descriptors that read and write the
option's fields, so `option.trt_option.enable_fp16 = True` sets `option.precision`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ultra_infer.base.errors import ConfigError
from ultra_infer.compat.option_fields import AUTOMATIC, OptionFields, set_backend_option, set_thread_count
from ultra_infer.ir.shapes import ShapeRange

_GIBIBYTE = 2**30


class _OptionView:
    """The base of the views. They have slots, so a misspelt attribute is an error and not an ignored setting."""

    __slots__ = ("option",)

    def __init__(self, option: OptionFields) -> None:
        self.option = option


class _BackendOptionAttribute:
    """An attribute that is stored in a backend's section of `backend_options`, under the attribute's name."""

    def __init__(self, backend: str, default: object) -> None:
        self._backend = backend
        self._default = default

    def __set_name__(self, view_class: type, name: str) -> None:
        self._key = name

    def __get__(self, view: _OptionView, view_class: type) -> Any:
        section = view.option.backend_options.get(self._backend, {})
        return section.get(self._key, self._default)

    def __set__(self, view: _OptionView, value: object) -> None:
        set_backend_option(view.option, self._backend, self._key, value)


class _ThreadCountAttribute:
    """An attribute that is stored in `threads`."""

    def __get__(self, view: _OptionView, view_class: type) -> int:
        return view.option.threads or AUTOMATIC

    def __set__(self, view: _OptionView, count: int) -> None:
        set_thread_count(view.option, count)


class _Fp16Attribute:
    """A switch that is stored in `precision`. Switching it off leaves any other precision as it is."""

    def __get__(self, view: _OptionView, view_class: type) -> bool:
        return _is_fp16(view.option)

    def __set__(self, view: _OptionView, enabled: bool) -> None:
        if enabled:
            view.option.precision = "fp16"
        elif _is_fp16(view.option):
            view.option.precision = None


def _is_fp16(option: OptionFields) -> bool:
    return str(option.precision).lower() == "fp16"


class OrtOptionView(_OptionView):
    """The value of `RuntimeOption.ort_option`."""

    __slots__ = ()

    graph_optimization_level = _BackendOptionAttribute("ort", default=AUTOMATIC)
    inter_op_num_threads = _BackendOptionAttribute("ort", default=AUTOMATIC)
    execution_mode = _BackendOptionAttribute("ort", default=AUTOMATIC)
    intra_op_num_threads = _ThreadCountAttribute()
    enable_fp16 = _Fp16Attribute()


class OpenVinoOptionView(_OptionView):
    """The value of `RuntimeOption.openvino_option`."""

    __slots__ = ()

    num_streams = _BackendOptionAttribute("openvino", default=1)
    hint = _BackendOptionAttribute("openvino", default="UNDEFINED")
    cpu_thread_num = _ThreadCountAttribute()

    def set_device(self, name: str = "CPU") -> None:
        """Set the device from OpenVINO's name for it, such as 'CPU' or 'GPU.1'."""
        lists_several_devices = ":" in name  # As in 'HETERO:GPU,CPU'.
        if lists_several_devices or name.upper() == "AUTO":
            raise ConfigError(f"{name!r} would let OpenVINO change device silently. Name one: CPU, GPU or NPU.")
        self.option.device = name.lower().replace(".", ":")

    def set_shape_info(self, shape_info: Mapping[str, Sequence[int]]) -> None:
        """Fix the shape of each input that is named."""
        shapes = {name: ShapeRange.parse(list(shape)) for name, shape in shape_info.items()}
        self.option.shapes.update(shapes)


class TrtOptionView(_OptionView):
    """The value of `RuntimeOption.trt_option`."""

    __slots__ = ()

    serialize_file = _BackendOptionAttribute("tensorrt", default="")
    max_batch_size = _BackendOptionAttribute("tensorrt", default=32)
    max_workspace_size = _BackendOptionAttribute("tensorrt", default=_GIBIBYTE)
    enable_fp16 = _Fp16Attribute()

    def set_shape(
        self,
        tensor_name: str,
        min_shape: Sequence[int],
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
    ) -> None:
        """Set the smallest, the usual and the largest shape of an input. Each defaults to the one before it."""
        opt_shape = opt_shape or min_shape
        max_shape = max_shape or opt_shape
        self.option.shapes[tensor_name] = ShapeRange(tuple(min_shape), tuple(opt_shape), tuple(max_shape))
