"""How the exporter traces a checkpoint that no family builds. A task says which recipe its models need."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias, get_args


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


def recipe_as_json(recipe: ExportRecipe) -> str:
    """Return a recipe as an argument for the exporter's process."""
    return json.dumps([type(recipe).__name__, asdict(recipe)])


def recipe_from_json(text: str) -> ExportRecipe:
    """Read what `recipe_as_json` has written."""
    class_name, fields = json.loads(text)
    classes = {recipe_class.__name__: recipe_class for recipe_class in get_args(ExportRecipe)}
    recipe: ExportRecipe = classes[class_name](**fields)
    return recipe
