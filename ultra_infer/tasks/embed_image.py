"""The `embed_image` task: a vector for a picture, for search and for clustering."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.ir.arrays import write_arrays
from ultra_infer.ir.tensor import Array
from ultra_infer.media.preprocess import Placement
from ultra_infer.models.recipes import ImageModel
from ultra_infer.sources import huggingface, image_processor
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.locating import model_files
from ultra_infer.tasks.conventions import Conventions
from ultra_infer.tasks.image_settings import find_preprocessor
from ultra_infer.tasks.image_task import ImageOptions, ImageTask, ImageTuning
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.results import as_text
from ultra_infer.tasks.similarity import lowest_cosine

_VECTOR_OUTPUTS = ("image_embeds", "pooler_output")
"""The outputs that are the picture's vector already, in the order of preference."""


class EmbedImageOptions(ImageOptions):
    """The `options` of an image embedder."""

    pooling: Literal["auto", "cls", "mean"] = "auto"
    """How the tokens' states become one vector. auto takes the model's own vector, or else the first token's."""
    normalize: bool = False
    """Whether the vector is scaled to a length of 1."""


class ImageEmbedderConventions(Conventions):
    """Recognises a vision checkpoint that has no head. A folder with an ONNX file needs `task` to be one."""

    export_recipe = ImageModel("", (), dynamic_size="never")

    def recognises_folder(self, folder: ModelFolder) -> bool:
        return (
            huggingface.has_head(folder, "Model") and image_processor.takes_pictures(folder) and not model_files(folder)
        )


class ImageEmbedderTuning(ImageTuning):
    metric = lowest_cosine("pictures")


class ImageEmbedder(ImageTask[Array]):
    """Turns a picture into a vector of float32."""

    task = "embed_image"
    Options = EmbedImageOptions
    deployment_keys = ("options", "preprocess")
    output_suffixes = (".npz",)
    conventions = ImageEmbedderConventions()
    tuning = ImageEmbedderTuning()

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, find_preprocessor(plan), plan.parse_options(EmbedImageOptions))
        names = [info.name for info in self._outputs]
        if names[0] == "logits":
            raise UnsupportedError("this model has a head, so it gives logits and no embedding. Leave out `task`.")
        self._vector_index = next((names.index(name) for name in _VECTOR_OUTPUTS if name in names), 0)
        self._states_index = names.index("last_hidden_state") if "last_hidden_state" in names else 0

    def result_as_json(self, result: Array) -> dict[str, Any]:
        return {"embedding": result.tolist()}

    def result_as_text(self, result: Array) -> str:
        return as_text({"embedding": result})

    def save(self, result: Array, item: Any, path: Path) -> None:
        write_arrays(path, {"embedding": result})

    def _postprocess(self, outputs: list[Array], placement: Placement) -> Array:
        pooling = self.options.pooling
        output = outputs[self._vector_index if pooling == "auto" else self._states_index].astype(np.float32)
        self._refuse_nan(output)
        if output.ndim == 1:
            vector = output
        elif output.ndim == 2:
            vector = output.mean(0) if pooling == "mean" else output[0].copy()
        elif output.ndim == 3:  # A convolutional network's map has no class token.
            vector = output.mean((0, 1) if self._preprocessor.layout.axes == "nhwc" else (1, 2))
        else:
            raise ModelError(f"an embedder gives a vector, tokens or a map, got {self._outputs[0]}")
        return vector / (np.linalg.norm(vector) or 1) if self.options.normalize else vector
