"""Getting an engine for an ONNX graph: from the store if it is there, and else by building it."""

from collections.abc import Callable, Iterable

import ultra_infer as ui
from ultra_infer_tensorrt import engine
from ultra_infer_tensorrt.buffers import Gpu
from ultra_infer_tensorrt.building import Network, Settings
from ultra_infer_tensorrt.engine import logger
from ultra_infer_tensorrt.profiles import Profile, Range, Sizes, wider
from ultra_infer_tensorrt.program import Program
from ultra_infer_tensorrt.storing import Store


class Supply:
    def __init__(self, option: ui.RuntimeOption, settings: Settings, gpu: Gpu) -> None:
        self._graph, self._cache, self._settings, self._gpu = option.graph(), option.cache(), settings, gpu
        versions = (str(engine.module().__version__), gpu.driver.device_names()[gpu.index])
        self._store = Store(option, settings.serialize_file, *versions, settings.max_workspace_size)
        self._dynamic = {info.name: info for info in self._graph.inputs if not info.is_static}
        self._profile = Profile()
        self.fixed = Profile({n: Range(r.min, r.opt, r.max) for n, r in option.shapes.items() if n in self._dynamic})
        """What the user set. It is never widened."""

    def first(self) -> Program | None:
        """None if the build has to wait for the first input."""
        plan, profile, fixed = self._store.read()
        # PaddleX sets no shapes once the file exists, so those that it was built for still count.
        fits = all(name in self._dynamic and self._dynamic[name].accepts(r.max) for name, r in fixed.shapes.items())
        if not self.fixed.shapes and fits:
            self.fixed = fixed
        if plan is not None and fixed == self.fixed:
            try:
                program = Program(plan, self._gpu, self._settings.pinned_memory)
            except RuntimeError as error:
                logger.warning("the stored engine will be built again, because %s", error)
            else:
                self._profile = profile
                return program
        network = Network(self._graph)
        if network.shape_inputs or not set(network.dynamic) <= self.fixed.shapes.keys():
            return None
        return self._build(network, [self.fixed])

    def holding(self, shapes: Sizes, values_of: Callable[[Iterable[str]], Sizes]) -> Program:
        network = Network(self._graph)
        shapes, values = {name: shapes[name] for name in network.dynamic}, values_of(network.shape_inputs)
        if miss := self.fixed.miss(shapes, {}):
            raise ui.InputError(f"{miss}. Build it for a wider range, with `shapes`.")
        if miss := self._profile.miss(shapes, values):
            logger.warning("building the engine again, because %s. Set `shapes` to avoid this.", miss)
        room = self._settings.max_batch_size
        return self._build(network, list(wider(self._profile, self.fixed, self._graph.inputs, shapes, values, room)))

    def _build(self, network: Network, profiles: list[Profile]) -> Program:
        self._cache.refuse_if_prepared("a TensorRT engine for these shapes")
        while True:
            profile = profiles.pop(0)
            logger.info("building an engine for %s", profile)
            try:
                plan = network.build(profile, self._settings)
                break
            except RuntimeError:
                if not profiles:
                    raise
        self._store.write(plan, profile, self.fixed)
        program = Program(plan, self._gpu, self._settings.pinned_memory)
        self._profile = profile
        return program
