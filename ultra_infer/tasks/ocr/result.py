"""What the OCR task returns for a picture."""

from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from ultra_infer.media.drawing import with_its_text
from ultra_infer.media.image import ImageLike, read_image
from ultra_infer.tasks.ocr.options import OcrOptions


@dataclass(frozen=True)
class Reading:
    """The lines of text in a picture, in reading order."""

    boxes: list[list[list[float]]]
    """Each line's four corners as (x, y), clockwise from the one that is top left in the picture."""
    text: list[str]
    rec_scores: list[float]
    """The mean probability of each line's characters."""
    _options: OcrOptions = field(default_factory=OcrOptions, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data."""
        return {"boxes": self.boxes, "text": self.text, "rec_scores": self.rec_scores}

    def draw(self, image: ImageLike) -> Image.Image:
        """Return a copy of the image with each line outlined and labelled. Dense text goes on a page beside it."""
        picture = read_image(image, self._options.channel_order, dpi=self._options.dpi)
        font = str(self._options.font) if self._options.font else None
        return with_its_text(picture, self.boxes, self.text, font)

    def __str__(self) -> str:
        return "\n".join(self.text)
