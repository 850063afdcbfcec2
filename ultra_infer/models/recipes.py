"""How the exporter traces a checkpoint that no family builds. A task says which recipe its models need."""

from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class ImageModel:
    """A transformers model that takes `pixel_values`."""

    auto_class: str
    """The class that loads it, such as AutoModelForImageClassification."""
    outputs: tuple[str, ...]
    dynamic_size: Literal["never", "with_shortest_edge", "unless_stated"]
    """When the image's height and width stay dynamic, by the `size` in preprocessor_config.json."""


@dataclass(frozen=True)
class TextEncoder:
    """A transformers model that takes token ids and gives `last_hidden_state`."""


@dataclass(frozen=True)
class DiffusersPipeline:
    """A U-Net, with an optional text encoder and VAE decoder."""


ExportRecipe: TypeAlias = ImageModel | TextEncoder | DiffusersPipeline
