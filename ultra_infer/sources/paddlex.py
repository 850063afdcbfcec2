"""PaddleX's files: a model folder's inference.yml in each of its dialects, and a pipeline's `hpi_config`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from ultra_infer.base.errors import ModelError, UltraInferError, UnsupportedError
from ultra_infer.base.settings import StrictModel
from ultra_infer.base.yaml_file import read_yaml
from ultra_infer.compat.aliases import BACKEND_ALIASES
from ultra_infer.contract.option import parse_backend
from ultra_infer.sources.folder import ModelFolder

FILE = "inference.yml"
_TEXT_KEYS = ("label_list", "character_dict")
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BY_NUMBER = ("nearest", "bilinear", "bicubic", "box", "lanczos")
_BY_NAME = {"linear": "bilinear", "cubic": "bicubic", "area": "box", "lanczos4": "lanczos"}

Steps = list[dict[str, Any]]


class HpiBackendConfig(StrictModel):
    cpu_num_threads: int | None = None
    precision: str | None = None
    use_dynamic_shapes: bool = True
    dynamic_shapes: dict[str, list[list[int]]] | None = None


class HpiConfig(StrictModel):
    backend: Annotated[str, AfterValidator(parse_backend)] | None = None
    backend_config: HpiBackendConfig = HpiBackendConfig()
    auto_config: bool = True
    auto_paddle2onnx: bool = True

    def as_settings(self) -> dict[str, Any]:
        own = self.backend_config
        found = {"backend": self.backend, "threads": own.cpu_num_threads, "precision": own.precision}
        found_shapes = {"shapes": own.dynamic_shapes} if own.use_dynamic_shapes else {}
        return {key: value for key, value in {**found, **found_shapes}.items() if value is not None}


class ModelFile:
    def __init__(self, path: Path) -> None:
        self._path, self._values = path, read_yaml(path, _TEXT_KEYS).values

    @property
    def kind(self) -> str | None:
        """'classifier', 'detector' or 'segmenter'. It is None for a model that only serves in a pipeline."""
        after = self._values.get("PostProcess")
        if isinstance(after, Mapping) and after.keys() & {"Topk", "MultiLabelThreshOutput"}:
            return "classifier"
        return "detector" if "Preprocess" in self._values else "segmenter" if "Deploy" in self._values else None

    def defaults(self) -> dict[str, Any]:
        """As a deployment's keys, `preprocess` aside."""
        with self._reading():
            after = self._values.get("PostProcess") or {}
            ranking = after.get("Topk") or after.get("MultiLabelThreshOutput") or {}
            options = {"top_k": ranking.get("topk"), "score_threshold": self._values.get("draw_threshold")}
            options["activation"] = "none" if "MultiLabelThreshOutput" in after else None
            labels = ranking.get("label_list") or self._values.get("label_list") or after.get("character_dict")
        return {"labels": labels, "options": {key: value for key, value in options.items() if value is not None}}

    def shapes(self, backend: str) -> dict[str, Any]:
        with self._reading():
            configs = (self._values.get("Hpi") or {}).get("backend_configs") or {}
            own = next((one for name, one in configs.items() if BACKEND_ALIASES.get(name, name) == backend), None)
            return dict((own or {}).get("dynamic_shapes") or {})

    def steps(self) -> Steps:
        values = self._values
        with self._reading():
            if "PreProcess" in values:
                listed = [next(iter(step.items())) for step in values["PreProcess"]["transform_ops"]]
            else:
                typed = values["Preprocess"] if "Preprocess" in values else values["Deploy"]["transforms"]
                listed = [(step["type"], {k: v for k, v in step.items() if k != "type"}) for step in typed]
            known, steps = _DIALECTS[self.kind or "classifier"], Steps()
            for name, settings in listed:
                if name not in known:
                    raise UnsupportedError(f"{self._path} has the step {name}. Those known are {', '.join(known)}.")
                steps += known[name](**settings or {})
        # Padding that follows the normalising is with zeros, which `fill: null` gives.
        return sorted(steps, key=lambda step: "normalize" in step)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UltraInferError:
            raise
        except (TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError, StopIteration) as error:
            raise ModelError(
                f"{self._path} is not as PaddleX writes it, or has an unknown setting: {error!r}"
            ) from error


def model_file(folder: ModelFolder | None) -> ModelFile | None:
    """Return a folder's inference.yml, if it has one."""
    if folder is None or FILE not in folder:
        return None
    return ModelFile(folder.path(FILE))


def kind_of(folder: ModelFolder) -> str | None:
    """Return the `ModelFile.kind` of a PaddleX folder, and None for any other."""
    file = model_file(folder)
    return file.kind if file else None


def has_paddle_weights(folder: ModelFolder) -> bool:
    return any(name.endswith((".pdmodel", ".pdiparams")) for name in folder.files)


def _pair(size: Any) -> list[int]:
    return [size, size] if isinstance(size, int) else list(size)


def _resize(how: int | str, library: str = "opencv", **size: Any) -> Steps:
    name = _BY_NUMBER[how] if isinstance(how, int) else _BY_NAME.get(how.lower(), how.lower())
    return [{"resize": {**size, "interpolation": name, "library": library}}]


def _normalize(mean: Any, std: Any, scale: float | str = 1 / 255) -> Steps:
    above, _, below = str(scale).strip("() ").partition("/")
    mean, std = ([value] * 3 if isinstance(value, int | float) else value for value in (mean, std))
    return [{"normalize": {"scale": float(above) / float(below or 1), "mean": mean, "std": std}}]


def _resize_image(
    resize_short: Any = None, size: Any = None, backend: str = "cv2", interpolation: str = "linear"
) -> Steps:
    sized = {"shorter_side": resize_short} if resize_short else {"size": _pair(size)[::-1]}
    return _resize(interpolation, "pillow" if backend.lower() == "pil" else "opencv", **sized)


def _normalize_image(
    mean: Any = _MEAN, std: Any = _STD, scale: Any = 1 / 255, order: Any = "", channel_num: int = 3
) -> Steps:
    return _normalize(mean, std, scale)


def _normalize_boxes(norm_type: Any = None, mean: Any = _MEAN, std: Any = _STD, is_scale: bool = True) -> Steps:
    mean, std = (mean, std) if norm_type in (None, "none", "mean_std") else (0, 1)
    return _normalize(mean, std, 1 / 255 if is_scale else 1)


def _resize_map(
    target_size: Any = -1, keep_ratio: bool = True, size_divisor: Any = 32, interp: str = "linear"
) -> Steps:
    sized = {"size": _pair(target_size)[::-1], "keep_ratio": keep_ratio, "multiple_of": size_divisor or 1}
    return [] if -1 in _pair(target_size) else _resize(interp, "opencv", **sized)


_DIALECTS: dict[str, dict[str, Callable[..., Steps]]] = {
    "classifier": {
        "ResizeImage": _resize_image,
        "CropImage": lambda size=224: [{"center_crop": {"size": _pair(size)[::-1]}}],
        "NormalizeImage": _normalize_image,
        "ToCHWImage": list,
    },
    "detector": {
        "Resize": lambda target_size, keep_ratio=False, interp=2: _resize(
            interp, size=_pair(target_size), keep_ratio=keep_ratio
        ),
        "NormalizeImage": _normalize_boxes,
        "Pad": lambda size, fill_value=(114, 114, 114): [{"pad": {"size": _pair(size), "fill": fill_value}}],
        "PadStride": lambda stride=32: [{"pad": {"multiple_of": max(stride, 1), "fill": None}}],
        "Permute": list,
    },
    "segmenter": {"Resize": _resize_map, "Normalize": lambda mean=0.5, std=0.5: _normalize(mean, std)},
}
