"""Writing results onto a picture."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont


def caption(image: Image.Image, lines: Sequence[str]) -> Image.Image:
    """A copy with the lines in its top left corner, in type as large as fits."""
    picture, text = image.copy(), "\n".join(lines)
    draw = ImageDraw.Draw(picture, "RGBA")
    size = max(10, min(picture.size) // 22)
    width = draw.multiline_textbbox((0, 0), text, ImageFont.load_default(size))[2] + size
    font = ImageFont.load_default(max(8, size * min(1, picture.width / width)))
    margin = size // 3
    _, _, right, bottom = draw.multiline_textbbox((margin, margin), text, font)
    draw.rectangle((0, 0, right + margin, bottom + margin), fill=(0, 0, 0, 170))
    draw.multiline_text((margin, margin), text, "white", font)
    return picture
