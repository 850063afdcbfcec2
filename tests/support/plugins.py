"""Backends that tests install: deliberately faulty ones, and some with a set speed or rank."""

import contextlib
import os
import time
from typing import ClassVar

import numpy as np
import onnx

import ultra_infer as ui
from ultra_infer.graph import Replacement, replace_nodes
from ultra_infer_ort import OrtBackend


class Plain(ui.Backend):
    """Right, and with only the four calls. Each faulty backend changes one thing."""

    def init(self, option):
        self.inner = OrtBackend()
        self.inner.init(option)

    def infer(self, inputs):
        return self.inner.infer(inputs)

    def get_input_infos(self):
        return self.inner.get_input_infos()

    def get_output_infos(self):
        return self.inner.get_output_infos()


class ReusesOutput(Plain):
    kept = None

    def infer(self, inputs):
        outputs = super().infer(inputs)
        if self.kept is None or self.kept.shape != outputs[0].shape:
            self.kept = outputs[0]
        self.kept[...] = outputs[0]
        return [self.kept, *outputs[1:]]


class SwapsOutputs(Plain):
    def infer(self, inputs):
        return super().infer(inputs)[::-1]


class BindsByPosition(Plain):
    def infer(self, inputs):
        return super().infer(dict(zip((info.name for info in self.get_input_infos()), inputs.values(), strict=True)))


class IgnoresStrides(Plain):
    def infer(self, inputs):
        return super().infer({name: x.ravel("K").reshape(x.shape) for name, x in inputs.items()})


class Races(Plain):
    thread_safe = True

    def infer(self, inputs):
        self.inputs = inputs
        time.sleep(0.001)
        return super().infer(self.inputs)


class WritesToInput(Plain):
    def infer(self, inputs):
        outputs = super().infer(inputs)
        for x in inputs.values():
            if x.flags.writeable:
                x[...] = 0
        return outputs


class RoundsToHalf(Plain):
    def infer(self, inputs):
        return super().infer({n: x.astype("f2").astype("f4") if x.dtype == "f4" else x for n, x in inputs.items()})


class NarrowsIntegers(Plain):
    def infer(self, inputs):
        return [y.astype("i4").astype("i8") if y.dtype == "i8" else y for y in super().infer(inputs)]


class WidensOutputs(Plain):
    def infer(self, inputs):
        return [y.astype("f4") if y.dtype == "f2" else y for y in super().infer(inputs)]


class PromotesScalars(Plain):
    def infer(self, inputs):
        return [np.atleast_1d(y) for y in super().infer(inputs)]


class Leaks(Plain):
    kept: ClassVar = []

    def infer(self, inputs):
        self.kept.append(super().infer(inputs))
        return [y.copy() for y in self.kept[-1]]


class SharesItsSession(Plain):
    def init(self, option):
        super().init(option)
        type(self).inner = self.__dict__.pop("inner")


class CachesByName(Plain):
    sessions: ClassVar = {}

    def init(self, option):
        super().init(option)
        self.inner = self.sessions.setdefault(str(option.model), self.inner)


class BreaksAfterAFailure(Plain):
    def infer(self, inputs):
        inner, self.inner = self.inner, None
        outputs = inner.infer(inputs)
        self.inner = inner
        return outputs


class HidesFailures(Plain):
    def infer(self, inputs):
        with contextlib.suppress(Exception):
            self.outputs = super().infer(inputs)
        return [output.copy() for output in self.outputs]


class Crashes(Plain):
    def infer(self, inputs):
        if any(not x.size for x in inputs.values()):
            os.abort()
        return super().infer(inputs)


class DeclinesDynamicShapes(Plain):
    def init(self, option):
        if not all(info.is_static for info in option.graph().inputs):
            raise ui.UnsupportedError("it has only static shapes")
        super().init(option)


class DeclinesEverything(Plain):
    def init(self, option):
        raise ui.UnsupportedError("it runs nothing")


class Planted(Plain):
    """The node that PLANTED names gives 5% too much."""

    @classmethod
    def lower(cls, graph, option):
        def plant(node):
            if node.name != os.environ["PLANTED"]:
                return None
            new = Replacement(node)
            return new.giving(new.op("Mul", *new.again(node.proto.input), 1.05))

        return replace_nodes(graph, plant)


class FusesWrongly(Plain):
    """Takes Sigmoid(Neg(x)) for Sigmoid(x), where nothing else needs the Neg."""

    @classmethod
    def lower(cls, graph, option):
        def fuse(node):
            first = node.producer(0)
            if node.op_type == "Sigmoid" and first and first.op_type == "Neg" and not first.is_result():
                return [onnx.helper.make_node("Sigmoid", first.proto.input, node.proto.output)]
            return None

        return replace_nodes(graph, fuse)


class LeaksThroughRelu(Plain):
    @classmethod
    def lower(cls, graph, option):
        def leak(node):
            if node.op_type == "Relu":
                return [onnx.helper.make_node("LeakyRelu", node.proto.input, node.proto.output, alpha=0.1)]
            return None

        return replace_nodes(graph, leak)


class CrashesOnTile(Plain):
    def init(self, option):
        if any(node.op_type == "Tile" for node in option.graph().nodes()):
            os._exit(9)
        super().init(option)


class Slow(Plain):
    """Outranks the real engines."""

    loaded = 0

    @classmethod
    def probe(cls, option):
        return ui.Probe("1", {"cpu": ui.DeviceSupport(rank=1)})

    def init(self, option):
        type(self).loaded += 1
        super().init(option)

    def infer(self, inputs):
        time.sleep(0.05)
        return super().infer(inputs)


class QuickAndWrong(Plain):
    @classmethod
    def probe(cls, option):
        return ui.Probe("1", {"cpu": ui.DeviceSupport(rank=99)})

    def infer(self, inputs):
        return [inputs["x"]]


class LacksCumSum(Plain):
    def init(self, option):
        if any(node.op_type == "CumSum" for node in option.graph().nodes()):
            raise ui.UnsupportedError("it has no running sum")
        super().init(option)


class FloorsTowardsZero(Plain):
    """Right for positive values only."""

    @classmethod
    def lower(cls, graph, option):
        def truncate(node):
            if node.op_type != "Floor":
                return None
            new = Replacement(node)
            integers = new.op("Cast", node.input(0), to=onnx.TensorProto.INT64)
            return new.giving(new.op("Cast", integers, to=onnx.TensorProto.FLOAT))

        return replace_nodes(graph, truncate)


class RoundsDifferently(Plain):
    """Each Exp is too large by a few of its last bits, which is no fault."""

    @classmethod
    def lower(cls, graph, option):
        def nudge(node):
            if node.op_type != "Exp":
                return None
            new = Replacement(node)
            return new.giving(new.op("Mul", *new.again(node.proto.input), 1 - 3e-7))

        return replace_nodes(graph, nudge)


class PlantedAndRoundsDifferently(Plain):
    @classmethod
    def lower(cls, graph, option):
        return Planted.lower(RoundsDifferently.lower(graph, option), option)


class ClampsIndices(Plain):
    def infer(self, inputs):
        return super().infer({name: np.clip(x, 0, 2) if name == "i" else x for name, x in inputs.items()})


class ForgetsThePast(Plain):
    """Its plain calls are right, but its own state starts every step with an empty cache."""

    def new_state(self, spec, slots):
        state = super().new_state(spec, slots)
        step = state.step

        def step_without_past(inputs, slots, fetch):
            outputs = step(inputs, slots, fetch)
            with contextlib.closing(Plain.new_state(self, spec, len(slots))) as empty:
                return empty.step(inputs, range(len(slots)), fetch) if fetch else outputs

        state.step = step_without_past
        return state


class PlantedAndPreferred(Planted):
    @classmethod
    def probe(cls, option):
        return ui.Probe("1", {"cpu": ui.DeviceSupport(rank=1)})


class RefusesInSilence(Plain):
    """Lacks the operators that LACKS lists, and its errors name none of them."""

    @classmethod
    def probe(cls, option):
        return ui.Probe("1", {"cpu": ui.DeviceSupport(), "gpu": ui.DeviceSupport(rank=1)})

    def init(self, option):
        if any(node.op_type in os.environ["LACKS"].split() for node in option.graph().nodes()):
            raise RuntimeError("error 7")
        super().init(ui.RuntimeOption(option.graph()).snapshot())


class WrongOnlyWhenWhole(Plain):
    """A part that is cut out of a model has no doc_string."""

    def init(self, option):
        self.error = bool(option.graph().model.doc_string)
        super().init(option)

    def infer(self, inputs):
        return [output + self.error for output in super().infer(inputs)]
