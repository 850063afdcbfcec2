"""What can be checked against NVIDIA's own packages without a GPU."""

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
from ultra_infer.deploy.plan import make_plan
from ultra_infer_tensorrt import TensorRtBackend, building, engine
from ultra_infer_tensorrt.profiles import Profile, Range

pytestmark = pytest.mark.live

LINKED = """
    createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL createNvOnnxParser_INTERNAL
    createNvOnnxParserRefitter_INTERNAL getBuilderPluginRegistry getNvOnnxParserVersion getPluginRegistry
    initLibNvInferPlugins
"""
"""The bindings import once a library exports these."""
DESCRIBE = """
import functools, json, sys
import tensorrt_bindings
found = (functools.reduce(getattr, name.split("."), tensorrt_bindings) for name in sys.argv[1:])
print(json.dumps([int(one) if hasattr(type(one), "__members__") else one.__doc__ or "" for one in found]))
"""


def public(owner, prefix=""):
    """The fake's names, each with what it stands for."""
    members = owner.__members__ if isinstance(owner, enum.EnumType) else vars(owner)
    for name, value in members.items():
        if not inspect.ismodule(value) and (not name.startswith("_") or (name == "__init__" and prefix in MADE_BY_US)):
            yield prefix + name, value
            if inspect.isclass(value):
                yield from public(value, f"{prefix}{name}.")


MADE_BY_US = ("Builder.", "OnnxParser.", "Runtime.")


def overloads(name, doc):
    """For each signature in a docstring, its parameters as (name, type, has a default)."""
    for listed in re.findall(rf"^(?:\d\. )?{name.rpartition('.')[2]}\((.*)\) ->", doc, re.MULTILINE):
        parts = re.findall(r"(\w+): (.*?)(?=, \w+: |$)", listed)
        yield [(parameter, kind, " = " in kind) for parameter, kind in parts]


def fits(function, real):
    ours = list(inspect.signature(function).parameters.values())
    kinds = {str: "str", int: "int", inspect.Parameter.empty: ""}
    same = all(
        p.name == name and kinds[p.annotation] in kind.lower() for p, (name, kind, _) in zip(ours, real, strict=False)
    )
    return same and len(ours) <= len(real) and all(default for _, _, default in real[len(ours) :])


@pytest.mark.parametrize("version", ["10", "11"])
def test_the_fake_has_only_the_real_names_and_signatures(version, tmp_path):
    package = shutil.copytree(
        Path(sys.prefix) / f"tensorrt-{version}" / "tensorrt_bindings", tmp_path / "tensorrt_bindings"
    )
    placeholder = "".join(f"void {name}(void) {{}}" for name in LINKED.split())
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", package / f"lib{library}.so.{version}"]
        subprocess.run(command, input=placeholder, text=True, check=True)
    with faked(version):
        fake = dict(public(importlib.import_module("tensorrt")))
    done = support.python("-c", DESCRIBE, *fake, env={"PYTHONPATH": tmp_path})
    assert done.returncode == 0, done.stderr
    for (name, value), real in zip(fake.items(), json.loads(done.stdout), strict=True):
        if inspect.isfunction(value):
            assert any(fits(value, one) for one in overloads(name, real)), (name, real)
        elif isinstance(value, enum.IntEnum):
            assert value == real, name
    binary = (package / "tensorrt.so").read_bytes()  # It looks for an allocator's methods by name, at run time.
    assert all(name in binary for name in (b"reallocate_output_async\0", b"notify_shape\0"))


def test_the_fake_driver_has_only_the_real_names_and_signatures():
    from cuda.bindings import driver as real

    with faked():
        fake = {
            name: value
            for name, value in vars(importlib.import_module("cuda.bindings.driver")).items()
            if name[:2] == "cu"
        }
    for name, function in fake.items():
        assert list(inspect.signature(function).parameters) == list(inspect.signature(getattr(real, name)).parameters)


@pytest.fixture
def rtx(monkeypatch):
    """TensorRT-RTX has the same builder, and needs no GPU for it."""
    monkeypatch.setattr(engine, "module", lambda: importlib.import_module("tensorrt_rtx"))
    yield
    engine.listener.cache_clear()


def test_real_engines_are_built_from_resnet(rtx):
    graph = make_plan(describe(support.RESNET, {})).graphs["model"].graph()
    profile = Profile({"pixel_values": Range((1, 3, 224, 224), (4, 3, 224, 224), (8, 3, 256, 256))})
    sizes = {}
    for precision in ("fp32", "fp16", "bf16"):
        network = building.Network(TensorRtBackend.lower(graph, ui.RuntimeOption(precision=precision)))
        assert network.dynamic == ["pixel_values"]
        sizes[precision] = len(network.build(profile, building.Settings()))
    assert sizes["fp32"] > graph.size > 1.5 * max(sizes["fp16"], sizes["bf16"])


def test_the_real_builder_takes_shape_tensors_and_gives_its_reasons(rtx):
    text = "g (float[12] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }"
    network = building.Network(ui.Graph(support.model(text)))
    assert network.shape_inputs == ["s"]
    assert network.build(Profile(values={"s": Range((3, 4), (3, 4), (3, 4))}), building.Settings())
    with pytest.raises(RuntimeError, match="profile"):
        network.build(Profile(), building.Settings())
    with pytest.raises(ui.UnsupportedError, match="Det"):
        building.Network(ui.Graph(support.model("g (float[2, 2] x) => (float y) { y = Det(x) }")))
