"""Compiles an ONNX graph to an .om file with atc, the model compiler in Huawei's CANN toolkit."""

import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import ultra_infer as ui
from ultra_infer_ascend import engine
from ultra_infer_ascend.settings import AscendSettings

OM_FILE_PATTERN = "model*.om"
"""This matches the compiled file. For a model with shape ranges, atc adds the platform to the name that it is given."""

_OUTPUT_NAME = "model"
_ONNX_FRAMEWORK = 5
"""atc's number for the ONNX format."""
_DYNAMIC = "-1"
_ERROR_CHARACTERS_SHOWN = 1000
_IMAGE_AXES = (2, 3)
"""The height and the width, in NCHW."""


def compile_graph(graph: ui.Graph, folder: Path, option: ui.RuntimeOption) -> Path:
    """Write the graph's .om file into `folder`, and return its path. With the stub runtime, the stub stands in."""
    settings = option.settings("ascend", AscendSettings)
    acl = engine.library(settings).acl
    # Without a precision mode, atc computes in fp16. The mode "origin" keeps the graph's own types.
    precision_mode = "fp16" if option.precision == "fp16" else "origin"
    arguments = [
        f"--model={graph.file()}",
        f"--framework={_ONNX_FRAMEWORK}",
        f"--soc_version={settings.soc_version or acl.get_soc_name()}",
        f"--precision_mode_v2={precision_mode}",
        *_shape_arguments(graph, option, settings),
        *settings.atc_arguments,
    ]
    if settings.runtime == "stub":
        return Path(acl.atc([*arguments, f"--output={folder / _OUTPUT_NAME}"]))
    return _run_atc(arguments, folder)


def _run_atc(arguments: Sequence[str], folder: Path) -> Path:
    program = shutil.which("atc")
    if program is None:
        command_to_run = shlex.join(["atc", *arguments, f"--output={_OUTPUT_NAME}"])
        raise ui.BackendUnavailableError(
            "converting ONNX needs atc, from the CANN toolkit, on the PATH. Or run this where it is, "
            f"and load the .om file: {command_to_run}"
        )

    command = [program, *arguments, f"--output={folder / _OUTPUT_NAME}"]
    with tempfile.TemporaryDirectory(prefix="ultra-infer-") as scratch:  # atc leaves files in its working folder.
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=scratch)
    om_files = sorted(folder.glob(OM_FILE_PATTERN))
    if process.returncode or not om_files:
        log = " ".join((process.stdout + process.stderr).split())
        raise ui.UnsupportedError(f"atc failed: {log[-_ERROR_CHARACTERS_SHOWN:]}")
    return om_files[0]


def _shape_arguments(graph: ui.Graph, option: ui.RuntimeOption, settings: AscendSettings) -> list[str]:
    """Return the arguments that tell atc the inputs' shapes and gears. A graph with static inputs needs none."""
    gear_arguments = _gear_arguments(settings)
    has_gears = bool(gear_arguments)
    dims_by_input = {info.name: _format_dims(info, option.shapes.get(info.name), has_gears) for info in graph.inputs}
    _check_gears(dims_by_input.values(), settings)
    for name in dims_by_input:
        if ";" in name:  # That character separates the inputs in --input_shape.
            raise ui.UnsupportedError(f"atc cannot take an input named {name!r}")
    if all(info.is_static for info in graph.inputs):
        return []

    input_shape = ";".join(f"{name}:{_join_commas(dims)}" for name, dims in dims_by_input.items())
    return [f"--input_shape={input_shape}", *gear_arguments]


def _gear_arguments(settings: AscendSettings) -> list[str]:
    """Return the arguments for the kind of gears that is set, if any is."""
    if settings.batch_gears:
        return [f"--dynamic_batch_size={_join_commas(settings.batch_gears)}"]
    if settings.size_gears:
        return ["--input_format=NCHW", f"--dynamic_image_size={_format_gears(settings.size_gears)}"]
    if settings.dim_gears:
        return ["--input_format=ND", f"--dynamic_dims={_format_gears(settings.dim_gears)}"]
    return []


def _format_gears(gears: Iterable[Sequence[int]]) -> str:
    return ";".join(_join_commas(gear) for gear in gears)


def _join_commas(sizes: Iterable[object]) -> str:
    return ",".join(str(size) for size in sizes)


def _format_dims(info: ui.TensorInfo, allowed: ui.ShapeRange | None, has_gears: bool) -> list[str]:
    """Spell each dimension of an input as atc does: "8" is fixed, "1~8" is a range, and "-1" is dynamic."""
    if allowed is None:
        if info.shape is None:
            raise ui.UnsupportedError(f"atc needs the rank of the input {info.name!r}. Set `shapes`.")
        return [str(size) for size in info.shape]

    dims = []
    for low, high in zip(allowed.min, allowed.max, strict=True):
        if low == high:
            dims.append(str(low))
        elif has_gears:
            dims.append(_DYNAMIC)
        else:
            dims.append(f"{low}~{high}")
    return dims


def _check_gears(input_dims: Iterable[Sequence[str]], settings: AscendSettings) -> None:
    """Refuse gears that do not set exactly the dimensions that are dynamic."""
    dynamic_axes = []  # This gets a tuple of axes for each input that has a dynamic one.
    for dims in input_dims:
        axes = tuple(axis for axis, size in enumerate(dims) if size == _DYNAMIC)
        if axes:
            dynamic_axes.append(axes)

    advice = "Fix the other dimensions with `shapes`."
    if settings.batch_gears and set(dynamic_axes) != {(0,)}:
        raise ui.ConfigError(f"batch_gears needs the first axis, and no other, to be dynamic. {advice}")
    if settings.size_gears and set(dynamic_axes) != {_IMAGE_AXES}:
        raise ui.ConfigError(f"size_gears needs the height and the width, and nothing else, to be dynamic. {advice}")
    count = sum(len(axes) for axes in dynamic_axes)
    if any(len(gear) != count for gear in settings.dim_gears):
        raise ui.ConfigError(f"each of dim_gears needs {count} sizes, one for each dynamic dimension of the inputs")
