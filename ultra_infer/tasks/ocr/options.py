"""What an OCR deployment names: the roles of its graphs, and its options."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ultra_infer.media.documents import MAX_DPI, USUAL_DPI
from ultra_infer.media.image import ChannelOrder
from ultra_infer.media.steps import Normalize
from ultra_infer.tasks.image_task import Share
from ultra_infer.tasks.options import Options

DET = "det"
"""The detector, which finds the lines of text."""
CLS = "cls"
"""The optional classifier, which tells whether a line is upside down."""
REC = "rec"
"""The recogniser, which reads a line."""

_Side = Annotated[int, Field(ge=32, le=4096)]


class OcrOptions(Options):
    """The `options` of an OCR deployment."""

    channel_order: ChannelOrder = "bgr"
    """The order of an image that is given as an array."""
    score_threshold: Share = 0.5
    """A line whose text scores less than this is dropped."""
    pixel_threshold: Share = 0.3
    """A pixel counts as text if the detector gives it a higher probability than this."""
    box_threshold: Share = 0.5
    """A region of such pixels counts as a line if the mean probability in its rectangle reaches this."""
    turn_threshold: Share = 0.9
    """A line is turned by 180 degrees if its score for being upside down is above this."""
    unclip_ratio: float = Field(1.6, gt=0, le=10)
    """How far a region is grown to cover its whole line: this times its area, over its perimeter."""
    min_side: _Side = 736
    """A picture with a shorter side is enlarged to this for the detector."""
    max_side: _Side = 2000
    """A picture with a longer side is first shrunk to this, or is read in tiles."""
    tiles: bool | Literal["auto"] = "auto"
    """Whether such a picture is read in tiles, at its full size. auto does that where shrinking would lose its text."""
    dpi: float = Field(USUAL_DPI, ge=1, le=MAX_DPI)
    """The resolution at which a PDF is rendered."""
    normalize: Normalize = Normalize(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
    """How the detector's input is normalised. Here the mean and std are in BGR order."""
    font: Path | None = None
    """A font file for `draw`. The built-in one has only Latin letters."""
