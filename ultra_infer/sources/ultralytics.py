"""Reading the metadata that Ultralytics' exporters write into an ONNX file, or beside an OpenVINO model."""

import ast
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.ir.graph import Graph
from ultra_infer.sources.folder import ModelFolder

FILE = "metadata.yaml"

# What Ultralytics writes under `task`.
BOXES = "detect"
INSTANCE_MASKS = "segment"
KEYPOINTS = "pose"
ORIENTED_BOXES = "obb"
CLASSES = "classify"
LABEL_MAP = "semantic"

OBJECT_KINDS = (BOXES, INSTANCE_MASKS, KEYPOINTS, ORIENTED_BOXES)
_DESCRIPTIONS = {
    BOXES: "finds boxes",
    INSTANCE_MASKS: "finds objects, each with a mask",
    KEYPOINTS: "finds poses",
    ORIENTED_BOXES: "finds oriented boxes",
    CLASSES: "classifies pictures",
    LABEL_MAP: "gives each pixel a class",
}

_NAMES_ENTRY = b"\n\x05names\x12"
"""How protobuf encodes the start of a metadata entry whose key is `names`."""
_TAIL_BYTES = 2**20
_KEYS_READ = ("task", "names", "imgsz", "stride", "batch", "channels", "head", "end2end", "args", "kpt_shape")
_USUAL_SIZE = (640, 640)
_LETTERBOX_GREY = 114

_MALFORMED_VALUE_ERRORS = (ValueError, SyntaxError, TypeError, LookupError, AttributeError, RecursionError, MemoryError)


@dataclass(frozen=True)
class UltralyticsExport:
    """What a model's metadata says. For a model from another tool, these are the values of a plain YOLO."""

    kind: str | None = None
    """What Ultralytics calls its task."""
    labels: list[str] | None = None
    size: tuple[int, int] = _USUAL_SIZE
    """The height and width that it was exported for."""
    stride: int | None = None
    is_grey: bool = False
    is_detr: bool = False
    lists_objects: bool = False
    """Whether the graph chooses its best boxes itself, with or without non-maximum suppression."""
    max_batch: int | None = None
    """A graph with non-maximum suppression has it for this many pictures only, even if its batch axis is dynamic."""
    keypoint_shape: tuple[int, int] | None = None
    """How many keypoints an object has, and how many numbers each of them."""

    def letterbox_steps(self, input_shape: Sequence[int], any_size: bool) -> list[dict[str, Any]]:
        """Return the steps with which Ultralytics prepares a picture for any model but a classifier.

        With `any_size`, a model whose sides are dynamic gets only the padding that its stride needs.
        """
        size = self._size_for(input_shape)
        fitting: list[dict[str, Any]] = [{"letterbox": {"size": size}}]
        if self.is_detr:
            fitting = [{"resize": {"size": size, "library": "opencv"}}]
        elif any_size and self.stride and tuple(input_shape[2:]) == (-1, -1):
            fitting = [
                {"resize": {"size": size, "keep_ratio": True, "library": "opencv"}},
                {"pad": {"multiple_of": self.stride, "fill": _LETTERBOX_GREY, "center": True}},
            ]
        return [*fitting, *self._last_steps()]

    def crop_steps(self, input_shape: Sequence[int]) -> list[dict[str, Any]]:
        """Return the steps with which Ultralytics prepares a picture for a classifier."""
        height, width = self._size_for(input_shape)
        if height != width:
            return [{"resize": {"size": (height, width)}}, *self._last_steps()]
        crop = {"size": (height, width), "rounding": "to_even"}
        return [{"resize": {"shorter_side": height}}, {"center_crop": crop}, *self._last_steps()]

    def require_kind(self, kinds: Sequence[str]) -> None:
        """Raise an UnsupportedError for a model of another kind, whose outputs would be misread."""
        if self.kind is None or self.kind in kinds:
            return
        if self.kind not in _DESCRIPTIONS:
            raise UnsupportedError(f"Ultralytics' {self.kind:.40} models have no task here. Use `task: tensor`.")
        raise UnsupportedError(
            f"this is an Ultralytics {self.kind} model, which {_DESCRIPTIONS[self.kind]}. "
            "Leave out `task`, and its metadata chooses the right one."
        )

    def _size_for(self, input_shape: Sequence[int]) -> tuple[int, int]:
        if len(input_shape) == 4 and min(input_shape[2:]) > 0:
            return input_shape[2], input_shape[3]
        return self.size

    def _last_steps(self) -> list[dict[str, Any]]:
        layout = [{"layout": {"channels": "grey"}}] if self.is_grey else []
        return [{"normalize": {}}, *layout]


def kind_of(path: Path) -> str | None:
    """Return what Ultralytics calls the task of a model file, or None if it is not one of its exports."""
    if not _may_have_class_names(path):
        return None
    graph = Graph.load(path)
    if "task" in graph.metadata:
        return graph.metadata["task"]

    # Older exporters write no task. Their detectors have one output, whose axes are the batch, boxes and values.
    has_ultralytics_keys = "stride" in graph.metadata or "imgsz" in graph.metadata
    output_ranks = [len(output.shape or ()) for output in graph.outputs]
    return BOXES if has_ultralytics_keys and output_ranks == [3] else None


def metadata_in(folder: ModelFolder | None) -> dict[str, str]:
    """Return the metadata of an exported folder, in the form that an ONNX file has it. Any other folder has none."""
    if folder is None or FILE not in folder or folder.path(FILE).stat().st_size > _TAIL_BYTES:
        return {}
    try:
        values = yaml.safe_load(folder.path(FILE).read_bytes())
    except (yaml.YAMLError, RecursionError):  # Other tools write files of this name too.
        return {}
    if not isinstance(values, dict) or values.get("author") != "Ultralytics":
        return {}
    return {key: _flat_text(values[key]) for key in _KEYS_READ if key in values}


def _flat_text(value: object) -> str:
    """Return a value as Python writes it. What is nested is cut short, since YAML's aliases can make that huge."""
    if isinstance(value, str):
        return value
    writer = reprlib.Repr()
    writer.maxlevel = 1
    writer.maxdict = writer.maxlist = writer.maxstring = _TAIL_BYTES
    return writer.repr(value)


def _may_have_class_names(path: Path) -> bool:
    """Tell whether a file is ONNX and seems to have `names` in its metadata.

    The metadata comes last in the file, so a look at the end spares most models from being parsed.
    """
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return path.suffix.lower() == ".onnx" and _NAMES_ENTRY in file.read()


def read_export(metadata: Mapping[str, str]) -> UltralyticsExport:
    """Return what a model's metadata says."""
    try:
        name_by_id = _python_value(metadata, "names")
        size = _python_value(metadata, "imgsz") or _USUAL_SIZE
        keypoint_shape = _python_value(metadata, "kpt_shape")
        has_suppression = bool((_python_value(metadata, "args") or {}).get("nms"))
        return UltralyticsExport(
            kind=metadata.get("task"),
            labels=[str(name_by_id[index]) for index in range(len(name_by_id))] if name_by_id else None,
            size=(int(size[0]), int(size[1])),
            stride=int(metadata["stride"]) if "stride" in metadata and "task" in metadata else None,
            is_grey=metadata.get("channels") == "1",
            is_detr=metadata.get("head") == "RTDETRDecoder",
            lists_objects=has_suppression or metadata.get("end2end") == "True",
            max_batch=int(metadata.get("batch", 1)) if has_suppression else None,
            keypoint_shape=(int(keypoint_shape[0]), int(keypoint_shape[1])) if keypoint_shape else None,
        )
    except _MALFORMED_VALUE_ERRORS as error:
        raise ModelError(f"the model's metadata is not as Ultralytics writes it: {error!r}") from error


def read_export_if_any(metadata: Mapping[str, str]) -> UltralyticsExport | None:
    """Do as `read_export` does, but return None unless the metadata is plainly Ultralytics'."""
    return read_export(metadata) if {"task", "names", "imgsz"} <= metadata.keys() else None


def _python_value(metadata: Mapping[str, str], key: str) -> Any:
    """Return a value that is written as a Python literal, or None if the key is missing. No code is run."""
    return ast.literal_eval(metadata.get(key, "None"))
