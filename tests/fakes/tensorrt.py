"""A strict fake of TensorRT's module, in the shape of the version that FAKE_TENSORRT names. It computes for real.

Its public names, and their parameters, are held to those of the real bindings by a test.
"""

import ctypes
import enum
import functools
import inspect
import os
import pickle
import threading

import numpy as np
import onnx
import onnx.reference

import fake_gpu as gpu

__version__ = f"{os.environ.get('FAKE_TENSORRT', '11')}.0.0"
_OLD = __version__.startswith("10")
_TYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "INT8": "int8", "INT32": "int32"}
_TYPES |= {"INT64": "int64", "BOOL": "bool", "UINT8": "uint8"}
_loggers = []

DataType = enum.Enum("DataType", list(_TYPES))
BuilderFlag = enum.Enum("BuilderFlag", ["TF32", *(["FP16", "INT8"] if _OLD else [])])
MemoryPoolType = enum.Enum("MemoryPoolType", ["WORKSPACE"])
TensorIOMode = enum.Enum("TensorIOMode", ["INPUT", "OUTPUT"])
TensorLocation = enum.Enum("TensorLocation", ["DEVICE", "HOST"])
TensorFormat = enum.Enum("TensorFormat", ["LINEAR"])
NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 1 if _OLD else 0})


def _refuse(reason, result):
    _loggers[0].log(ILogger.Severity.ERROR, reason)
    return result


def _call(failure="never"):
    """Checks the context and the arguments' types, and returns `failure` where one is injected."""

    def decorate(method):
        kinds = [parameter.annotation for parameter in inspect.signature(method).parameters.values()]

        @functools.wraps(method)
        def call(*arguments):
            gpu.require(getattr(gpu.thread, "depth", 0), f"{method.__name__} without a current context")
            for kind, value in zip(kinds, arguments, strict=False):
                gpu.require(kind is inspect.Parameter.empty or isinstance(value, kind), f"a wrong type in {method}")
            if failure != "never" and gpu.fails(method.__name__):
                return _refuse("an injected failure", failure)
            return method(*arguments)

        return call

    return decorate


class _Counted:
    def __new__(cls, *arguments):
        gpu.objects[cls.__name__] += 1
        return super().__new__(cls)

    def __del__(self):
        gpu.objects[type(self).__name__] -= 1


class ILogger:
    Severity = enum.IntEnum("Severity", {"INTERNAL_ERROR": 0, "ERROR": 1, "WARNING": 2})

    def log(self, severity, msg: str):
        raise NotImplementedError


class IOutputAllocator:
    pass


def init_libnvinfer_plugins(logger, namespace: str):
    _loggers.append(logger)
    return True


def _shape_tensors(model):
    """The tensors whose values decide a shape: the sizes of a Reshape, the bounds of a Slice, and their sources."""
    names = set()
    for node in reversed(model.graph.node):
        if node.op_type in ("Reshape", "Slice"):
            names.update(node.input[1:])
        if node.op_type != "Shape" and names.intersection(node.output):
            names.update(node.input)
    return names


class ITensor:
    name = shape = is_shape_tensor = None

    def __init__(self, value, model):
        self.name = value.name
        self.shape = tuple(dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim)
        self.is_shape_tensor = value.name in _shape_tensors(model)
        self._dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _tensors(model):
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [ITensor(value, model) for value in model.graph.input if value.name not in stored]
    return inputs, [ITensor(value, model) for value in model.graph.output]


class INetworkDefinition:
    num_inputs = num_outputs = 0

    @_call()
    def get_input(self, index: int):
        return _tensors(self._model)[0][index]


class OnnxParser:
    num_errors = 0

    def __init__(self, network, logger):
        self._network = network

    @_call(False)
    def parse_from_file(self, model: str):
        self._network._model = found = onnx.load(model)
        self._errors = [f"no importer for {n.op_type}" for n in found.graph.node if n.op_type in ("Det", "Mish")]
        self.num_errors = len(self._errors)
        self._network.num_inputs, self._network.num_outputs = map(len, _tensors(found))
        return not self._errors

    @_call()
    def get_error(self, index: int):
        return self._errors[index]


class IOptimizationProfile:
    def __init__(self):
        self._shapes, self._values = {}, {}

    @_call()
    def set_shape(self, input: str, min, opt, max):
        self._shapes[input] = (min, opt, max)

    @_call()
    def set_shape_input(self, input: str, min, opt, max):
        self._values[input] = (min, opt, max)


class IBuilderConfig:
    def __init__(self):
        self._flags, self._profile = {BuilderFlag.TF32}, IOptimizationProfile()

    @_call()
    def set_memory_pool_limit(self, pool, pool_size: int):
        gpu.require(pool is MemoryPoolType.WORKSPACE, "an unknown pool")

    @_call()
    def clear_flag(self, flag):
        self._flags.discard(flag)

    @_call(-1)
    def add_optimization_profile(self, profile):
        self._profile = profile
        return 0


class Builder:
    def __init__(self, logger):
        pass

    @_call(None)
    def create_network(self, flags: int):
        gpu.require(flags >> NetworkDefinitionCreationFlag.STRONGLY_TYPED & 1, "a weakly typed network")
        return INetworkDefinition()

    @_call(None)
    def create_builder_config(self):
        return IBuilderConfig()

    @_call(None)
    def create_optimization_profile(self):
        return IOptimizationProfile()

    @_call(None)
    def build_serialized_network(self, network, config):
        gpu.require(BuilderFlag.TF32 not in config._flags, "TF32 was left on")
        shapes, values = config._profile._shapes, config._profile._values
        for tensor in _tensors(network._model)[0]:
            if (-1 in tensor.shape and tensor.name not in shapes) or (
                tensor.is_shape_tensor and tensor.name not in values
            ):
                return _refuse(f"{tensor.name} is missing from the profile", None)
        return memoryview(b"ftrt" + pickle.dumps((__version__, network._model.SerializeToString(), shapes, values)))


class Runtime(_Counted):
    def __init__(self, logger):
        pass

    @_call(None)
    def deserialize_cuda_engine(self, serialized_engine):
        try:
            version, *parts = pickle.loads(serialized_engine[4:])
        except Exception:
            return _refuse("the magic tag does not match", None)
        return ICudaEngine(*parts) if version == __version__ else _refuse("the version tag does not match", None)


class ICudaEngine(_Counted):
    num_io_tensors = 0

    def __init__(self, model, shapes, values):
        self._model, self._shapes, self._values = onnx.load_from_string(model), shapes, values
        self._inputs, self._outputs = _tensors(self._model)
        self._tensors = {tensor.name: tensor for tensor in (*self._inputs, *self._outputs)}
        self.num_io_tensors = len(self._tensors)

    @_call()
    def get_tensor_name(self, index: int):
        return list(self._tensors)[index]

    @_call()
    def get_tensor_mode(self, name: str):
        return TensorIOMode.INPUT if self._tensors[name] in self._inputs else TensorIOMode.OUTPUT

    @_call()
    def get_tensor_dtype(self, name: str):
        return next(DataType[theirs] for theirs, ours in _TYPES.items() if ours == self._tensors[name]._dtype.name)

    @_call()
    def get_tensor_shape(self, name: str):
        return self._tensors[name].shape

    @_call()
    def get_tensor_format(self, name: str):
        return TensorFormat.LINEAR

    @_call()
    def get_tensor_location(self, name: str):
        return TensorLocation.HOST if self._tensors[name].is_shape_tensor else TensorLocation.DEVICE

    @_call()
    def is_shape_inference_io(self, name: str):
        return self._tensors[name].is_shape_tensor

    @_call()
    def get_tensor_profile_shape(self, name: str, profile_index: int):
        return list(self._shapes[name])

    @_call()
    def get_tensor_profile_values(self, name: int, profile_index: str):
        return list(self._values[profile_index])

    @_call(None)
    def create_execution_context(self):
        return IExecutionContext(self)


class IExecutionContext(_Counted):
    def __init__(self, engine):
        self._engine, self._evaluator = engine, onnx.reference.ReferenceEvaluator(engine._model)
        self._by_data = any(node.op_type == "NonZero" for node in engine._model.graph.node)
        self._shapes, self._addresses, self._allocators, self._running = {}, {}, {}, threading.Lock()

    @_call(False)
    def set_input_shape(self, name: str, shape):
        self._shapes[name] = tuple(shape)
        low, _, high = self._engine._shapes.get(name) or [self._engine._tensors[name].shape] * 3
        return bool(np.all(np.clip(shape, low, high) == shape)) or _refuse("the shape is outside the profile", False)

    @_call(False)
    def set_tensor_address(self, name: str, memory: int):
        self._addresses[name] = memory
        return True

    @_call(False)
    def set_output_allocator(self, name: str, output_allocator):
        gpu.require(isinstance(output_allocator, IOutputAllocator), "not an allocator")
        self._allocators[name] = output_allocator
        return True

    @_call(["injected"])
    def infer_shapes(self):
        try:
            results = self._compute(with_data=False)
        except (RuntimeError, TypeError, ValueError) as error:
            return _refuse(str(error), ["all"])
        self._shapes.update({name: (-1,) * y.ndim if self._by_data else y.shape for name, y in results.items()})
        return []

    @_call()
    def get_tensor_shape(self, name: str):
        return self._shapes[name]

    @_call(False)
    def execute_async_v3(self, stream_handle: int):
        gpu.require(stream_handle and stream_handle in gpu.streams, "the default stream, or none")
        addresses = [self._addresses.get(name) for name in self._engine._tensors]
        gpu.require(all(addresses), "a tensor without an address")
        gpu.require(self._running.acquire(blocking=False), "two calls on one context")
        try:
            gpu.drain(stream_handle)
            for name, result in self._compute(with_data=True).items():
                address = self._addresses[name]
                if self._by_data:
                    allocator = self._allocators[name]
                    if not (
                        address := allocator.reallocate_output_async(name, address, result.nbytes, 256, stream_handle)
                    ):
                        return _refuse("the allocator gave no memory", False)
                    allocator.notify_shape(name, result.shape)
                work = functools.partial(gpu.view(address, result.nbytes).__setitem__, slice(None), result.tobytes())
                with gpu.lock:
                    gpu.streams[stream_handle].append(work)
            return True
        finally:
            self._running.release()

    def _compute(self, with_data):
        feed = {}
        for tensor in self._engine._inputs:
            array, address = np.zeros(self._shapes[tensor.name], tensor._dtype), self._addresses[tensor.name]
            if tensor.is_shape_tensor:
                gpu.require(address < gpu.FIRST_ADDRESS, "a shape tensor on the device")
                array = np.frombuffer(ctypes.string_at(address, array.nbytes), array.dtype).reshape(array.shape)
                low, _, high = self._engine._values[tensor.name]
                gpu.require(np.all(np.clip(array, low, high) == array), "a shape tensor outside the profile")
            elif with_data:
                array = np.frombuffer(gpu.view(address, array.nbytes).tobytes(), array.dtype).reshape(array.shape)
            feed[tensor.name] = array
        pairs = zip(self._engine._outputs, self._evaluator.run(None, feed), strict=True)
        return {tensor.name: np.asarray(result, tensor._dtype) for tensor, result in pairs}
