"""FastDeploy's methods of `RuntimeOption`, such as `use_gpu` and `set_model_path`."""

import os

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.compat.engine_options import OpenVinoOptionView, OrtOptionView, TrtOptionView
from ultra_infer.compat.model_format import ModelFormat
from ultra_infer.compat.option_fields import AUTOMATIC, OptionFields, set_backend_option, set_thread_count
from ultra_infer.ir.graph import Graph


class OptionCalls:
    """A mixin of `RuntimeOption`. It has no state: each call writes to the option's fields, and the last write wins."""

    __slots__ = ()

    # Without these two lines, a type checker infers narrower types from the assignments below.
    model: str | os.PathLike[str] | bytes | Graph | None
    backend: str | None

    def set_model_path(
        self: OptionFields,
        model_path: str | os.PathLike[str],
        params_path: str = "",
        model_format: ModelFormat = ModelFormat.AUTOREC,
    ) -> None:
        """Set the model to a file. A Paddle model is refused."""
        _refuse_paddle_model(params_path, model_format)
        self.model = model_path

    def set_model_buffer(
        self: OptionFields,
        model_buffer: bytes,
        params_buffer: bytes | str = "",
        model_format: ModelFormat = ModelFormat.AUTOREC,
    ) -> None:
        """Set the model to the bytes of an ONNX file. A Paddle model is refused."""
        _refuse_paddle_model(params_buffer, model_format)
        self.model = model_buffer

    def use_cpu(self: OptionFields) -> None:
        """Run on the CPU."""
        self.device = "cpu"

    def use_gpu(self: OptionFields, device_id: int = 0) -> None:
        """Run on the GPU with this index."""
        self.device = f"gpu:{device_id}" if device_id else "gpu"

    def use_ascend(self: OptionFields, device_id: int = 0) -> None:
        """Run on the NPU with this index."""
        self.device = f"npu:{device_id}" if device_id else "npu"

    def use_ort_backend(self: OptionFields) -> None:
        """Run on ONNX Runtime."""
        self.backend = "ort"

    def use_openvino_backend(self: OptionFields) -> None:
        """Run on OpenVINO."""
        self.backend = "openvino"

    def use_trt_backend(self: OptionFields) -> None:
        """Run on TensorRT."""
        self.backend = "tensorrt"

    def use_om_backend(self: OptionFields) -> None:
        """Run on Ascend, whose compiled models are .om files."""
        self.backend = "ascend"

    def set_cpu_thread_num(self: OptionFields, thread_num: int = AUTOMATIC) -> None:
        """Set the number of CPU threads. With -1, the backend chooses it."""
        set_thread_count(self, thread_num)

    def enable_pinned_memory(self: OptionFields) -> None:
        """Have TensorRT copy to and from the GPU through page-locked host memory."""
        set_backend_option(self, "tensorrt", "pinned_memory", True)

    def disable_pinned_memory(self: OptionFields) -> None:
        """Have TensorRT copy to and from the GPU through ordinary host memory."""
        set_backend_option(self, "tensorrt", "pinned_memory", False)

    @property
    def ort_option(self: OptionFields) -> OrtOptionView:
        """ONNX Runtime's settings, under FastDeploy's names."""
        return OrtOptionView(self)

    @property
    def openvino_option(self: OptionFields) -> OpenVinoOptionView:
        """OpenVINO's settings, under FastDeploy's names."""
        return OpenVinoOptionView(self)

    @property
    def trt_option(self: OptionFields) -> TrtOptionView:
        """TensorRT's settings, under FastDeploy's names."""
        return TrtOptionView(self)


def _refuse_paddle_model(parameters: object, model_format: ModelFormat) -> None:
    """Raise if the arguments describe a Paddle model. Only that format comes with separate parameters."""
    if parameters or model_format is ModelFormat.PADDLE:
        raise UnsupportedError("Paddle's own model format is not read. Convert the model with paddle2onnx.")
