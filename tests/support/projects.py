"""A user's folder with tasks, steps and a pipeline of their own, on models whose right answers are known."""

import textwrap

from PIL import Image

import support

MEAN_COLOUR = "g (float[n, 3, 8, 8] x) => (float[n, 3] mean) { p = GlobalAveragePool(x)  mean = Flatten(p) }"

BRIGHTNESS = """
from dataclasses import dataclass

import numpy as np

import ultra_infer as ui
from palette import NAMES


@dataclass
class Light:
    colour: str
    levels: np.ndarray
    size: tuple


class Brightness(ui.ModelTask):
    takes = "image"

    class Options(ui.Options):
        scale: float = 1.0

    def preprocess(self, image):
        if image.width == 13:
            return 1 / 0
        return {"x": np.asarray(image.resize((8, 8)), np.float32).transpose(2, 0, 1)[None]}

    def postprocess(self, outputs, image):
        if image.width == 14:
            raise KeyError("fourteen")
        if image.width == 15:
            raise ui.InputError("fifteen is too odd")
        (levels,) = outputs["mean"]
        return Light(NAMES[levels.argmax()], levels * self.options.scale, image.size)
"""

HALVES = """
import ultra_infer as ui


class Halves(ui.Pipeline):
    takes = "image"

    def predict(self, image):
        middle = image.width // 2
        left = self.uses["left"].predict(image.crop((0, 0, middle, image.height)))
        right = self.uses["right"].predict(image.crop((middle, 0, image.width, image.height)))
        assert image.height != 13, "unlucky"
        return {"colours": [left.colour, right.labels[0]], "levels": left.levels}
"""

STEPS = """
from PIL import ImageOps


class Invert:
    def __init__(self, times=1):
        self.times = times

    def __call__(self, image):
        for _ in range(self.times):
            image = ImageOps.invert(image)
        return image
"""

FILES = {
    "palette.py": "NAMES = ['red', 'green', 'blue']",
    "brightness.py": BRIGHTNESS,
    "halves.py": HALVES,
    "steps.py": STEPS,
    "brightness.yaml": """
        task: brightness.py:Brightness
        model: mean.onnx
        options: {scale: 2}
    """,
    "halves.yaml": """
        task: halves.py:Halves
        uses:
          left: brightness.yaml
          right:
            task: classify
            model: mean.onnx
            labels: [red, green, blue]
            preprocess:
              - steps.py:Invert: {times: 2}
              - resize: {size: [8, 8]}
    """,
}


def write(folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(textwrap.dedent(text).lstrip("\n"))
    return folder / name


def project(folder):
    for name, text in FILES.items():
        write(folder, name, text)
    support.save(MEAN_COLOUR, folder / "mean.onnx")
    return folder


def two_colours(left, right, size=(40, 20)):
    picture = Image.new("RGB", size, left)
    picture.paste(right, (size[0] // 2, 0, *size))
    return picture
