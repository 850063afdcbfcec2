"""A task of one's own: whether a photo shows a cat or a dog, from an ImageNet classifier.

ultra-infer run examples/task/pets.yaml cat.jpg --output answer.png
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import ultra_infer as ui

IMAGENET_MEAN = np.float32([0.485, 0.456, 0.406])
IMAGENET_STD = np.float32([0.229, 0.224, 0.225])
BREEDS = {"cat": slice(281, 286), "dog": slice(151, 269)}
"""ImageNet has a class for each breed. These are their numbers."""


@dataclass
class Pet:
    animal: str | None
    chances: dict[str, float]

    def draw(self, image: Image.Image) -> Image.Image:
        picture = image.copy()
        text = self.animal or "no pet"
        ImageDraw.Draw(picture).text((10, 10), text, "white", font_size=32, stroke_width=2, stroke_fill="black")
        return picture


class Pets(ui.ModelTask):
    takes = "image"

    class Options(ui.Options):
        threshold: float = 0.5
        """The least chance at which an animal is named."""

    def preprocess(self, image: Image.Image) -> dict[str, np.ndarray]:
        square = ImageOps.fit(image, (224, 224))
        pixels = (np.asarray(square, np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_STD
        return {"pixel_values": pixels.transpose(2, 0, 1)[None]}

    def postprocess(self, outputs: dict[str, np.ndarray], image: Image.Image) -> Pet:
        logits = outputs["logits"][0]
        probabilities = np.exp(logits - logits.max())
        probabilities /= probabilities.sum()

        chances = {animal: float(probabilities[classes].sum()) for animal, classes in BREEDS.items()}
        likeliest = max(chances, key=chances.get)
        return Pet(likeliest if chances[likeliest] >= self.options.threshold else None, chances)
