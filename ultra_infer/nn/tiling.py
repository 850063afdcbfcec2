"""How a language model that also sees turns a picture into a part of its prompt."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import TypeAlias

from PIL import Image

from ultra_infer.nn.config import Config

VISION = "vision"
"""The role of the graph that encodes one tile: `pixel_values` of [1, 3, height, width] to [1, tokens, hidden size]."""

Picture: TypeAlias = Image.Image
"""An upright RGB image."""


class Tiling(Config):
    """The schema of a family's preprocessor_config.json, and the way in which it cuts a picture into tiles.

    The three fields here say how a tile's pixels are normalised for the vision graph.
    """

    rescale_factor: float = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)

    @abstractmethod
    def layout(self, picture: Picture, size: int | None, split: bool | None) -> Iterator[str | Picture]:
        """Yield what stands for the picture in a prompt: tiles, and the text that goes around them.

        `size` and `split` are the user's options `image_size` and `image_splitting`, or None where they are not set.
        """
