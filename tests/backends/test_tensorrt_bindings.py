"""Checks the fakes and the engine builder against NVIDIA's own packages, as far as that goes without a GPU."""

import enum
import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import support
import ultra_infer as ui
from support.gpu import faked
from ultra_infer.deploy.description import describe
from ultra_infer.deploy.resolving import resolve
from ultra_infer_tensorrt import TensorRtBackend, engine, logger
from ultra_infer_tensorrt.builder import ParsedNetwork
from ultra_infer_tensorrt.profiles import OptimizationProfile, ProfileRange
from ultra_infer_tensorrt.settings import TensorRtSettings

pytestmark = pytest.mark.live

LINKED_SYMBOLS = """
    createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL createNvOnnxParser_INTERNAL
    createNvOnnxParserRefitter_INTERNAL getBuilderPluginRegistry getNvOnnxParserVersion getPluginRegistry
    initLibNvInferPlugins
"""
"""The real bindings can be imported once some library exports these symbols, even as empty functions."""
DESCRIBE_REAL_NAMES = """
import functools, json, sys
import tensorrt_bindings
members = [functools.reduce(getattr, name.split("."), tensorrt_bindings) for name in sys.argv[1:]]
print(json.dumps([int(member) if hasattr(type(member), "__members__") else member.__doc__ or "" for member in members]))
"""
"""This script prints, for each dotted name, the number of an enum's member, or else the docstring."""
CLASSES_THAT_WE_CONSTRUCT = ("Builder.", "OnnxParser.", "Runtime.")


def public_members(owner, prefix=""):
    """Yield the dotted name and the value of each public member of a module or class, and of the classes in it."""
    members = owner.__members__ if isinstance(owner, enum.EnumType) else vars(owner)
    for name, value in members.items():
        is_used_constructor = name == "__init__" and prefix in CLASSES_THAT_WE_CONSTRUCT
        if inspect.ismodule(value) or (name.startswith("_") and not is_used_constructor):
            continue
        yield prefix + name, value
        if inspect.isclass(value):
            yield from public_members(value, f"{prefix}{name}.")


def overloads(dotted_name, docstring):
    """Yield each signature in a docstring of the bindings, as a list of (name, type, whether it has a default)."""
    function_name = dotted_name.rpartition(".")[2]
    for signature in re.findall(rf"^(?:\d\. )?{function_name}\((.*)\) ->", docstring, re.MULTILINE):
        parameters = re.findall(r"(\w+): (.*?)(?=, \w+: |$)", signature)
        yield [(name, real_type, " = " in real_type) for name, real_type in parameters]


def matches_signature(fake_function, real_parameters):
    """Say whether a fake has the real parameters in order. It may leave off last ones that have defaults."""
    fake_parameters = list(inspect.signature(fake_function).parameters.values())
    if len(fake_parameters) > len(real_parameters):
        return False
    type_names = {str: "str", int: "int", inspect.Parameter.empty: ""}
    for parameter, (real_name, real_type, _) in zip(fake_parameters, real_parameters, strict=False):
        if parameter.name != real_name or type_names[parameter.annotation] not in real_type.lower():
            return False
    return all(has_default for _, _, has_default in real_parameters[len(fake_parameters) :])


@pytest.mark.parametrize("version", ["10", "11"])
def test_the_fake_has_only_the_real_names_and_signatures(version, tmp_path):
    package = shutil.copytree(
        Path(sys.prefix) / f"tensorrt-{version}" / "tensorrt_bindings", tmp_path / "tensorrt_bindings"
    )
    placeholder = "".join(f"void {name}(void) {{}}" for name in LINKED_SYMBOLS.split())
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", package / f"lib{library}.so.{version}"]
        subprocess.run(command, input=placeholder, text=True, check=True)
    with faked(version):
        fake = dict(public_members(importlib.import_module("tensorrt")))
    done = support.python("-c", DESCRIBE_REAL_NAMES, *fake, env={"PYTHONPATH": tmp_path})
    assert done.returncode == 0, done.stderr
    for (name, value), real in zip(fake.items(), json.loads(done.stdout), strict=True):
        if inspect.isfunction(value):
            assert any(matches_signature(value, overload) for overload in overloads(name, real)), (name, real)
        elif isinstance(value, enum.IntEnum):
            assert value == real, name
    # The bindings look an allocator's methods up by name at run time, so only the binary has those names.
    binary = (package / "tensorrt.so").read_bytes()
    assert all(name in binary for name in (b"reallocate_output_async\0", b"notify_shape\0"))


def test_the_fake_driver_has_only_the_real_names_and_signatures():
    from cuda.bindings import driver as real

    with faked():
        fake_driver = importlib.import_module("cuda.bindings.driver")
        fake = {name: value for name, value in vars(fake_driver).items() if name.startswith("cu")}
    for name, function in fake.items():
        assert list(inspect.signature(function).parameters) == list(inspect.signature(getattr(real, name)).parameters)


@pytest.fixture
def rtx(monkeypatch):
    """Put TensorRT-RTX in place of TensorRT. It has the same builder, and needs no GPU to build."""
    monkeypatch.setattr(engine, "module", lambda: importlib.import_module("tensorrt_rtx"))
    yield
    logger.tensorrt_logger.cache_clear()


def test_real_engines_are_built_from_resnet(rtx):
    graph = resolve(describe(support.RESNET, {})).graphs["model"].graph()
    profile = OptimizationProfile({"pixel_values": ProfileRange((1, 3, 224, 224), (4, 3, 224, 224), (8, 3, 256, 256))})
    sizes = {}
    for precision in ("fp32", "fp16", "bf16"):
        network = ParsedNetwork(TensorRtBackend.lower(graph, ui.RuntimeOption(precision=precision)))
        assert network.dynamic_inputs == ["pixel_values"]
        sizes[precision] = len(network.build(profile, TensorRtSettings()))
    assert sizes["fp32"] > graph.size > 1.5 * max(sizes["fp16"], sizes["bf16"])


def test_the_real_builder_takes_shape_tensors_and_gives_its_reasons(rtx):
    text = "g (float[12] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }"
    network = ParsedNetwork(ui.Graph(support.model(text)))
    assert network.shape_tensors == ["s"]
    assert network.build(OptimizationProfile(values={"s": ProfileRange((3, 4), (3, 4), (3, 4))}), TensorRtSettings())
    with pytest.raises(RuntimeError, match="profile"):
        network.build(OptimizationProfile(), TensorRtSettings())
    with pytest.raises(ui.UnsupportedError, match="Det"):
        ParsedNetwork(ui.Graph(support.model("g (float[2, 2] x) => (float y) { y = Det(x) }")))
