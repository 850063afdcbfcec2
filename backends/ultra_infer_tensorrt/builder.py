"""Parses an ONNX graph into a TensorRT network, and builds a serialized engine from that."""

from typing import Any

import ultra_infer as ui
from ultra_infer_tensorrt import engine
from ultra_infer_tensorrt.logger import checked, tensorrt_logger
from ultra_infer_tensorrt.profiles import OptimizationProfile
from ultra_infer_tensorrt.settings import TensorRtSettings

_PARSER_ERRORS_SHOWN = 3


class ParsedNetwork:
    """A graph as TensorRT's parser has read it, from which engines can be built.

    The network is strongly typed: it computes in the graph's own types, as every network does in TensorRT 11.
    """

    def __init__(self, graph: ui.Graph) -> None:
        trt = engine.module()
        self._builder = trt.Builder(tensorrt_logger())
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self._network = checked(self._builder.create_network(flags), "create a network")
        # The parser owns the weights, so it must live as long as the network.
        self._parser = trt.OnnxParser(self._network, tensorrt_logger())
        self._parse(graph)

        inputs = [self._network.get_input(index) for index in range(self._network.num_inputs)]
        self.dynamic_inputs = [tensor.name for tensor in inputs if -1 in tuple(tensor.shape)]
        """The inputs that have a dynamic dimension. A profile must give a range for their shapes."""
        self.shape_tensors = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
        """The inputs whose values are sizes. A profile must give a range for their values."""

    def build(self, profile: OptimizationProfile, settings: TensorRtSettings) -> bytes:
        """Return a serialized engine that takes the inputs within `profile`."""
        trt = engine.module()
        config = checked(self._builder.create_builder_config(), "create a build configuration")
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.max_workspace_size)
        config.clear_flag(trt.BuilderFlag.TF32)  # TF32 keeps only 10 bits of an fp32 mantissa.
        if profile.shapes or profile.values:
            profile_index = config.add_optimization_profile(self._to_tensorrt(profile))
            checked(profile_index >= 0, "take the profile")
        serialized = checked(self._builder.build_serialized_network(self._network, config), "build the engine")
        return bytes(serialized)

    def _parse(self, graph: ui.Graph) -> None:
        succeeded = self._parser.parse_from_file(str(graph.file()))
        # The parser can report success having read nothing, so the outputs are counted too.
        if succeeded and self._network.num_outputs == len(graph.outputs):
            return
        errors = [str(self._parser.get_error(index)) for index in range(self._parser.num_errors)]
        reason = " ".join(errors[:_PARSER_ERRORS_SHOWN]) or "nothing, but outputs are missing"
        raise ui.UnsupportedError(f"its parser says: {reason}")

    def _to_tensorrt(self, profile: OptimizationProfile) -> Any:
        """Return the profile as an `IOptimizationProfile`."""
        trt_profile = checked(self._builder.create_optimization_profile(), "create a profile")
        for name, allowed in profile.shapes.items():
            trt_profile.set_shape(name, allowed.min, allowed.opt, allowed.max)
        for name, allowed in profile.values.items():
            trt_profile.set_shape_input(name, allowed.min, allowed.opt, allowed.max)
        return trt_profile
