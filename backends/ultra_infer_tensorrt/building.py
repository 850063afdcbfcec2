"""From an ONNX graph to a serialized engine."""

from typing import Any

import pydantic

import ultra_infer as ui
from ultra_infer_tensorrt import engine
from ultra_infer_tensorrt.profiles import Profile


class Settings(pydantic.BaseModel):
    """`backend_options["tensorrt"]`."""

    serialize_file: str = ""
    """Where to keep the engine, in place of the cache."""
    max_batch_size: int = pydantic.Field(32, ge=1)
    """The room that a dynamic first axis gets where `shapes` is silent."""
    max_workspace_size: int = pydantic.Field(2**30, ge=0)
    pinned_memory: bool = True

    @pydantic.field_validator("serialize_file", mode="before")
    @classmethod
    def _as_text(cls, value: object) -> str:
        return str(value or "")


class Network:
    """A parsed graph. It is strongly typed: it computes in the graph's own types, as version 11 always does."""

    def __init__(self, graph: ui.Graph) -> None:
        trt = engine.module()
        self._builder = trt.Builder(engine.listener())
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self._network = engine.checked(self._builder.create_network(flags), "create a network")
        self._parser = trt.OnnxParser(self._network, engine.listener())  # It owns the weights.
        # It can return True having read nothing.
        if not self._parser.parse_from_file(str(graph.file())) or self._network.num_outputs != len(graph.outputs):
            errors = [str(self._parser.get_error(index)) for index in range(self._parser.num_errors)]
            raise ui.UnsupportedError(f"its parser says: {' '.join(errors[:3]) or 'nothing, but outputs are missing'}")
        tensors = [self._network.get_input(index) for index in range(self._network.num_inputs)]
        self.dynamic = [tensor.name for tensor in tensors if -1 in tuple(tensor.shape)]
        self.shape_inputs = [tensor.name for tensor in tensors if tensor.is_shape_tensor]

    def build(self, profile: Profile, settings: Settings) -> bytes:
        trt = engine.module()
        config = engine.checked(self._builder.create_builder_config(), "create a build configuration")
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.max_workspace_size)
        config.clear_flag(trt.BuilderFlag.TF32)  # It keeps only 10 bits of an fp32 mantissa.
        if profile.shapes or profile.values:
            engine.checked(config.add_optimization_profile(self._profile(profile)) >= 0, "take the profile")
        return bytes(engine.checked(self._builder.build_serialized_network(self._network, config), "build the engine"))

    def _profile(self, profile: Profile) -> Any:
        made = engine.checked(self._builder.create_optimization_profile(), "create a profile")
        for name, sizes in profile.shapes.items():
            made.set_shape(name, sizes.min, sizes.opt, sizes.max)
        for name, sizes in profile.values.items():
            made.set_shape_input(name, sizes.min, sizes.opt, sizes.max)
        return made
