"""Reading the inference.yml that PaddleX writes beside a model.

The file has three dialects, which list the preprocessing under different keys: `PreProcess` for classifiers and OCR
models, `Preprocess` for detectors, and `Deploy` for segmenters.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import ModelError, UltraInferError, UnsupportedError
from ultra_infer.base.yaml_file import read_yaml
from ultra_infer.compat.aliases import BACKEND_ALIASES
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.paddlex.transforms import TRANSFORMS_BY_KIND, Steps

FILE = "inference.yml"

_TEXT_KEYS = ("label_list", "character_dict")
"""The lists whose items are text, even where they look like numbers."""
_SINGLE_LABEL = "Topk"
_MULTI_LABEL = "MultiLabelThreshOutput"

_MALFORMED_FILE_ERRORS = (TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError, StopIteration)


class InferenceConfig:
    """A parsed inference.yml. Each part is interpreted only when it is asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = read_yaml(path, _TEXT_KEYS).values

    @property
    def kind(self) -> str | None:
        """The model's kind: 'classifier', 'detector' or 'segmenter'.

        It is None for a model that serves only as a part of a pipeline, as those of OCR do.
        """
        postprocess = self._values.get("PostProcess")
        if isinstance(postprocess, Mapping) and (_SINGLE_LABEL in postprocess or _MULTI_LABEL in postprocess):
            return "classifier"
        if "Preprocess" in self._values:
            return "detector"
        if "Deploy" in self._values:
            return "segmenter"
        return None

    def defaults(self) -> dict[str, Any]:
        """Return the model's `labels` and `options`, as a deployment would have them."""
        with self._malformed_file_explained():
            postprocess = self._values.get("PostProcess") or {}
            ranking = postprocess.get(_SINGLE_LABEL) or postprocess.get(_MULTI_LABEL) or {}
            labels = ranking.get("label_list") or self._values.get("label_list") or postprocess.get("character_dict")
            options = {"top_k": ranking.get("topk"), "score_threshold": self._values.get("draw_threshold")}
            if _MULTI_LABEL in postprocess:
                options["activation"] = "none"
        return {"labels": labels, "options": {key: value for key, value in options.items() if value is not None}}

    def shapes(self, backend: str) -> dict[str, Any]:
        """Return the smallest, usual and largest shape of each input, if the file has them for this backend."""
        with self._malformed_file_explained():
            hpi = self._values.get("Hpi") or {}
            config_by_backend = hpi.get("backend_configs") or {}
            for name, config in config_by_backend.items():
                if BACKEND_ALIASES.get(name, name) == backend:
                    shapes = config.get("dynamic_shapes") if config else None
                    return dict(shapes or {})
        return {}

    def steps(self) -> Steps:
        """Return the model's preprocessing, as the items of a deployment's `preprocess`."""
        translators = TRANSFORMS_BY_KIND[self.kind or "classifier"]
        steps: Steps = []
        with self._malformed_file_explained():
            for name, settings in self._transforms():
                if name not in translators:
                    raise UnsupportedError(
                        f"{self._path} has the step {name}. Those known are {', '.join(translators)}."
                    )
                steps.extend(translators[name](**(settings or {})))
        # We normalise last. Where PaddleX pads after normalising, it pads with zeros, and `fill: null` does the same.
        return sorted(steps, key=lambda step: "normalize" in step)

    def _transforms(self) -> list[tuple[str, Any]]:
        """Return the name and the settings of each of PaddleX's transforms, in order."""
        if "PreProcess" in self._values:
            # Each entry is `NAME: SETTINGS`.
            return [next(iter(entry.items())) for entry in self._values["PreProcess"]["transform_ops"]]

        if "Preprocess" in self._values:
            return [_split_off_type(entry) for entry in self._values["Preprocess"]]
        return [_split_off_type(entry) for entry in self._values["Deploy"]["transforms"]]

    @contextlib.contextmanager
    def _malformed_file_explained(self) -> Iterator[None]:
        """Turn the errors that an unexpected structure or value causes into a `ModelError` that names the file."""
        try:
            yield
        except UltraInferError:
            raise
        except _MALFORMED_FILE_ERRORS as error:
            raise ModelError(
                f"{self._path} is not as PaddleX writes it, or has an unknown setting: {error!r}"
            ) from error


def _split_off_type(entry: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the name and the settings of a transform that has its name under `type`, beside the settings."""
    return entry["type"], {key: value for key, value in entry.items() if key != "type"}


def read_inference_config(folder: ModelFolder | None) -> InferenceConfig | None:
    """Return a folder's inference.yml, if it has one."""
    if folder is None or FILE not in folder:
        return None
    return InferenceConfig(folder.path(FILE))


def kind_of(folder: ModelFolder) -> str | None:
    """Return the `InferenceConfig.kind` of a PaddleX folder, and None for any other."""
    file = read_inference_config(folder)
    return file.kind if file else None


def has_paddle_weights(folder: ModelFolder) -> bool:
    """Tell whether a folder has a model in Paddle's own format, which no backend reads."""
    return any(name.endswith((".pdmodel", ".pdiparams")) for name in folder.files)
