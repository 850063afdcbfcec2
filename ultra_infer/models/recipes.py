"""The recipes that tell the exporter how to load and call a checkpoint that no model family builds.

A task names the recipe for its models as its `export_recipe`. Recipes are plain data, because they are passed to the
exporter's subprocess on its command line.
"""

import json
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias, get_args


@dataclass(frozen=True)
class ImageModel:
    """The recipe for a transformers model that takes `pixel_values`."""

    auto_class: str
    """The class that loads it, such as AutoModelForImageClassification. If empty, it is the one in config.json."""
    outputs: tuple[str, ...]
    """The fields of the model's result that become the graph's outputs. If empty, all that are tensors do."""
    dynamic_size: Literal["never", "with_shortest_edge", "unless_stated"]
    """When the graph takes images of any height and width. That depends on the size in preprocessor_config.json.

    With "with_shortest_edge", it does if that size has a `shortest_edge`. With "unless_stated", it does for any kind
    of size. In both cases, a size that states a `height` makes the graph's size fixed.
    """


@dataclass(frozen=True)
class TextEncoder:
    """The recipe for a transformers model that takes token ids and gives `last_hidden_state`."""


@dataclass(frozen=True)
class DiffusersPipeline:
    """The recipe for a diffusers pipeline: a U-Net, with an optional text encoder and VAE decoder."""


ExportRecipe: TypeAlias = ImageModel | TextEncoder | DiffusersPipeline


def recipe_as_json(recipe: ExportRecipe) -> str:
    """Return a recipe as an argument for the exporter's subprocess."""
    return json.dumps([type(recipe).__name__, asdict(recipe)])


def recipe_from_json(text: str) -> ExportRecipe:
    """Return the recipe that `recipe_as_json` has written."""
    class_name, fields = json.loads(text)
    classes = {recipe_class.__name__: recipe_class for recipe_class in get_args(ExportRecipe)}
    recipe: ExportRecipe = classes[class_name](**fields)
    return recipe
