"""From an ONNX graph to an .om file, with Huawei's atc."""

import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import ultra_infer as ui
from ultra_infer_ascend import engine
from ultra_infer_ascend.settings import Settings

_ONNX = 5
"""atc's number for that format."""


def convert(graph: ui.Graph, folder: Path, option: ui.RuntimeOption) -> Path:
    settings = option.settings("ascend", Settings)
    acl = engine.library(settings).acl
    arguments = [f"--model={graph.file()}", f"--framework={_ONNX}"]
    arguments.append(f"--soc_version={settings.soc_version or acl.get_soc_name()}")
    # Left alone, it computes in fp16.
    arguments.append(f"--precision_mode_v2={'fp16' if option.precision == 'fp16' else 'origin'}")
    arguments += [*_shapes(graph, option, settings), *settings.atc_arguments]
    if settings.runtime == "stub":
        return Path(acl.atc([*arguments, f"--output={folder / 'model'}"]))
    if (program := shutil.which("atc")) is None:
        raise ui.BackendUnavailableError(
            "converting ONNX needs atc, from the CANN toolkit, on the PATH. Or run this where it is, "
            f"and load the .om file: {shlex.join(['atc', *arguments, '--output=model'])}"
        )
    with tempfile.TemporaryDirectory(prefix="ultra-infer-") as scratch:  # It leaves files where it runs.
        command = [program, *arguments, f"--output={folder / 'model'}"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=scratch)
    made = sorted(folder.glob("model*.om"))  # For ranges, it adds the platform to the name.
    if done.returncode or not made:
        raise ui.UnsupportedError(f"atc failed: {' '.join((done.stdout + done.stderr).split())[-1000:]}")
    return made[0]


def _shapes(graph: ui.Graph, option: ui.RuntimeOption, settings: Settings) -> list[str]:
    gears = {
        "dynamic_batch_size": ",".join(map(str, settings.batch_gears)),
        "dynamic_image_size": ";".join(f"{height},{width}" for height, width in settings.size_gears),
        "dynamic_dims": ";".join(",".join(map(str, gear)) for gear in settings.dim_gears),
    }
    arguments = [f"--{flag}={value}" for flag, value in gears.items() if value]
    sizes = {info.name: _sizes(info, option.shapes.get(info.name), bool(arguments)) for info in graph.inputs}
    _check_gears([one for one in sizes.values() if "-1" in one], settings)
    if unspeakable := [name for name in sizes if ";" in name]:
        raise ui.UnsupportedError(f"atc cannot take an input named {unspeakable[0]!r}")
    if all(info.is_static for info in graph.inputs):
        return []
    formats = ["--input_format=ND"] if settings.dim_gears else ["--input_format=NCHW"] if settings.size_gears else []
    return [f"--input_shape={';'.join(f'{name}:{_commas(one)}' for name, one in sizes.items())}", *formats, *arguments]


def _commas(sizes: list[str]) -> str:
    return ",".join(sizes)


def _sizes(info: ui.TensorInfo, allowed: ui.ShapeRange | None, has_gears: bool) -> list[str]:
    if allowed:
        pairs = zip(allowed.min, allowed.max, strict=True)
        return [str(low) if low == high else "-1" if has_gears else f"{low}~{high}" for low, high in pairs]
    if info.shape is None:
        raise ui.UnsupportedError(f"atc needs the rank of the input {info.name!r}. Set `shapes`.")
    return [str(size) for size in info.shape]


def _check_gears(dynamic: list[list[str]], settings: Settings) -> None:
    axes = {tuple(axis for axis, size in enumerate(one) if size == "-1") for one in dynamic}
    count = sum(one.count("-1") for one in dynamic)
    mend = "Fix the other dimensions with `shapes`."
    if settings.batch_gears and axes != {(0,)}:
        raise ui.ConfigError(f"batch_gears needs the first axis, and no other, to be dynamic. {mend}")
    if settings.size_gears and axes != {(2, 3)}:
        raise ui.ConfigError(f"size_gears needs the height and the width, and nothing else, to be dynamic. {mend}")
    if any(len(gear) != count for gear in settings.dim_gears):
        raise ui.ConfigError(f"each of dim_gears needs {count} sizes, one for each dynamic dimension of the inputs")
