"""What a model family says about itself. An entry point in the group `ultra_infer.models` names one `Family`."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ultra_infer.nn.checkpoint import Checkpoint
from ultra_infer.nn.decoder import LanguageModel
from ultra_infer.nn.tiling import Tiling


@dataclass(frozen=True)
class Architecture:
    """One model class of transformers, such as `ViTForImageClassification`, and how to write it as ONNX."""

    task: str
    """The task that its graphs serve: a task's name, or `package.module:Class`."""
    build: Callable[[Checkpoint], None]
    """The function that writes the checkpoint's graphs."""
    _: KW_ONLY
    version: int = 1
    """Raise it when `build` writes another graph, so that the cached ones are made again."""
    weight_precisions: tuple[str, ...] = ()
    """The precisions in which `build` stores weights, the default first. Any other is left to the backend."""
    cpu_roles: tuple[str, ...] = ()
    """The graphs whose quantised weights can be laid out for a CPU: rotated at int8, and centred at int4."""
    fits: Callable[[Mapping[str, Any]], bool] = lambda config: True
    """Whether `build` knows the variant that a config.json describes. Any other goes to the exporter."""
    alternatives: "tuple[Architecture, ...]" = ()
    """The same class, for other tasks. One is taken if the user names its task, or if that recognises the folder."""
    yields_to_onnx: bool = False
    """Whether a folder's own ONNX file is loaded instead, unless the folder is recognised as one for `task`."""


@dataclass(frozen=True)
class Family:
    """The models that share a `model_type` in their config.json."""

    model_type: str
    architectures: Mapping[str, Architecture]
    """What it builds, by the name that config.json has under `architectures`."""
    _: KW_ONLY
    language_model: type[LanguageModel] | None = None
    """Its decoder, which `Checkpoint.language_model` then finds by `model_type`."""
    default_context: int | None = None
    """The context length of its language model where config.json has no `max_position_embeddings`."""
    tiling: type[Tiling] | None = None
    """How a picture goes into a prompt, for a language model that also sees."""
    image_processor: str | None = None
    """The image processor to assume where preprocessor_config.json names none, if it is another family's."""
