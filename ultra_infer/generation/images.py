"""Pictures as a decoder's tokens, in Idefics3's way: square tiles, and then the whole picture."""

import hashlib
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from PIL import Image
from pydantic import Field

from ultra_infer.base.settings import StrictModel
from ultra_infer.ir.tensor import Array
from ultra_infer.media.image import ChannelOrder, ImageLike, read_image
from ultra_infer.media.preprocess import Preprocessor
from ultra_infer.media.steps import Normalize, Step
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.huggingface import parse_config
from ultra_infer.sources.image_processor import FILE

VISION = "vision"
MARK = "<image>"
"""Where a chat template puts a picture."""
_FRAME, _WHOLE = "<fake_token_around_image>", "<global-img>"
LONGEST_SIDE = 4096


class _Edge(StrictModel):
    longest_edge: int = Field(ge=1, le=LONGEST_SIDE)


class _Config(StrictModel):
    do_resize: bool = True
    size: _Edge = _Edge(longest_edge=1456)
    max_image_size: _Edge = _Edge(longest_edge=364)
    do_image_splitting: bool = True
    resample: Literal[0, 1, 2, 3, 4, 5] = 1
    rescale_factor: float = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True
    # Every picture is made RGB, and no tile needs padding.
    do_convert_rgb: bool = True
    do_pad: bool = True
    image_processor_type: str = ""
    processor_class: str = ""


class Tile:
    """Its `ids` are negative, and follow from its pixels, so that a prompt with the same picture shares its prefix."""

    def __init__(self, picture: Image.Image, tokens: int) -> None:
        first = int.from_bytes(hashlib.sha256(picture.tobytes()).digest()[:5]) * tokens + 1
        self.picture, self.ids = picture, range(-first, -first - tokens, -1)
        self.rows: Array | None = None


class ImageEncoder:
    """Loads at the first picture."""

    def __init__(
        self,
        graphs: GraphSet,
        folder: ModelFolder,
        size: int | None,
        split: bool | None,
        channel_order: ChannelOrder,
    ) -> None:
        values: dict[str, Any] = {key: value for key, value in folder.json(FILE).items() if value is not None}
        self._config = config = parse_config(_Config, values, f"{FILE} of {folder.name}")
        self._size = size or (config.size.longest_edge if config.do_resize else None)
        self._split = config.do_image_splitting if split is None else split
        self._graphs, self._channel_order = graphs, channel_order
        self._tokens = (graphs.signature(VISION).outputs[0].shape or (0, 0))[1]
        normalize = Normalize(scale=config.rescale_factor, mean=config.image_mean, std=config.image_std)
        self._normalize = Preprocessor([Step(normalize=normalize)])

    def layout(self, image: ImageLike) -> Iterator[str | Tile]:
        """Cheap: a tile is encoded only when the decoder gets to it."""
        picture, side = read_image(image, self._channel_order), self._config.max_image_size.longest_edge
        if size := self._size or (max(picture.size) > LONGEST_SIDE and LONGEST_SIDE):
            picture = self._resized(picture, _scaled(picture.size, size, even=True))
        if self._split:
            width, height = _scaled(picture.size, math.ceil(max(picture.size) / side) * side, even=False)
            columns, rows = (max(math.ceil(length / side), 1) for length in (width, height))
            picture = self._resized(picture, (columns * side, rows * side))
            for row in range(rows if rows * columns > 1 else 0):
                for column in range(columns):
                    yield f"{_FRAME}<row_{row + 1}_col_{column + 1}>"
                    yield Tile(
                        picture.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)), self._tokens
                    )
                yield "\n" if row + 1 < rows else "\n\n"
        yield _FRAME + _WHOLE
        yield Tile(self._resized(picture, (side, side)), self._tokens)
        yield _FRAME

    def inputs(self, tile: Tile) -> dict[str, Array]:
        return {"pixel_values": self._normalize(tile.picture)[0][None]}

    def encode(self, tiles: Iterable[Tile], stop: threading.Event | None = None) -> bool:
        """False if it was stopped first."""
        with self._graphs.loop(VISION):
            for tile in tiles:
                if stop and stop.is_set():
                    return False
                self.rows(tile)
        return True

    def rows(self, tile: Tile) -> Array:
        if tile.rows is None:
            tile.rows = self._graphs.run(VISION, self.inputs(tile))[0][0]
        return tile.rows

    def load(self) -> None:
        self._graphs.load(only=VISION)

    def _resized(self, picture: Image.Image, size: tuple[int, int]) -> Image.Image:
        return picture.resize(size, Image.Resampling(self._config.resample))


def _scaled(size: tuple[int, int], longest: int, even: bool) -> tuple[int, int]:
    width, height = size
    shorter = int(longest / (width / height)) if width >= height else int(longest * (width / height))
    shorter = max(shorter + (shorter % 2 if even else 0), 1)
    return (longest, shorter) if width >= height else (shorter, longest)
