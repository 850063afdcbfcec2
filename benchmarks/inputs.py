"""Photos from scikit-image and scikit-learn, and rendered pages."""

import random
import textwrap
from importlib.metadata import files
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

_PHOTOS = {
    "scikit-image": "astronaut camera chelsea coffee coins motorcycle_left rocket",
    "scikit-learn": "china flower",
}


def photos():
    return {
        file.stem: Image.open(file.locate()).convert("RGB")
        for package, names in _PHOTOS.items()
        for file in files(package)
        if file.stem in names.split() and file.suffix in (".png", ".jpg")
    }


def photo(folder, size=None):
    """A cat, of 451 by 300 pixels unless it is scaled."""
    picture = photos()["chelsea"]
    picture.resize(size or picture.size, Image.Resampling.BICUBIC).save(path := f"{folder}/cat-{size}.jpg", quality=92)
    return path


def crops(folder, count, seed):
    """JPEG files, each with from 40% to all of a photo's width and height, and half of them mirrored."""
    Path(folder).mkdir()
    draw, pictures = random.Random(seed), list(photos().values())
    for index in range(count):
        picture, share = pictures[index % len(pictures)], draw.uniform(0.4, 1)
        width, height = (int(side * share) for side in picture.size)
        left, top = draw.randint(0, picture.width - width), draw.randint(0, picture.height - height)
        crop = picture.crop((left, top, left + width, top + height))
        crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if draw.random() < 0.5 else crop
        crop.save(f"{folder}/{index}.jpg", quality=92)
    return sorted(map(str, Path(folder).iterdir()))


def pages(folder, count, seed):
    """By PNG file, its twelve lines of shuffled words and numbers."""
    from ultra_infer.tasks.generate.benchmark import PASSAGE

    Path(folder).mkdir()
    draw, found = random.Random(seed), {}
    for index in range(count):
        words = draw.sample(PASSAGE.split() + [str(draw.randint(10, 9999)) for _ in range(30)], 150)
        lines, size = textwrap.wrap(" ".join(words), draw.randint(35, 60))[:12], draw.randint(20, 30)
        page = Image.new("RGB", (1000, 760), "white")
        ImageDraw.Draw(page).multiline_text(
            (40, 40), "\n".join(lines), "black", ImageFont.load_default(size), spacing=24
        )
        page.save(path := f"{folder}/{index}.png")
        found[path] = lines
    return found
