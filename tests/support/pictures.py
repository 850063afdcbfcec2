"""Small vision models whose right answers are known, and real ones."""

from importlib.metadata import files

import numpy as np
import onnx
from PIL import Image, ImageDraw, ImageFont

import support
from ultra_infer.graph import GraphBuilder

DETR, MINILM, DDPM = "facebook/detr-resnet-50", "Xenova/all-MiniLM-L6-v2", "google/ddpm-cifar10-32"
BY_COLOUR = "g (float[n, 3, h, w] x) => (float[n, 3, h, w] y) { y = Add(x, x) }"
"""A segmenter whose classes are red, green and blue."""
CELLS = 8400


def planted(size, box, colour="red"):
    picture = Image.new("RGB", size)
    picture.paste(colour, box)
    return picture


def red_finder(path, layout, metadata=None):
    """A detector of three classes. It sees where its input is red, and calls that class 1."""
    g = GraphBuilder()
    x = g.input("image", np.float32, ["n", 3, 640, 640])
    red = g.op(
        "Cast", g.op("Greater", g.op("Sub", g.op("Gather", x, 0, axis=1), g.op("Gather", x, 1, axis=1)), 0.5), to=1
    )
    steps = np.arange(1, 641, dtype=np.float32)
    seen = [g.op("ReduceMax", red, axes=[axis], keepdims=0) for axis in (1, 2)]
    ends = g.op("Concat", *(g.op("ReduceMax", g.op("Mul", one, steps), axes=[1]) for one in seen), axis=1)
    sizes = g.op("Concat", *(g.op("ReduceSum", one, [1]) for one in seen), axis=1)
    found = g.op("ReduceMax", seen[0], axes=[1])
    corners = [g.op("Sub", ends, sizes), ends]
    centred = [g.op("Sub", ends, g.op("Mul", sizes, 0.5)), sizes]

    def values(*numbers):
        return g.op("Mul", found, np.float32(numbers))

    if layout == "paddle":
        factors = g.op("Gather", g.input("scale_factor", np.float32, ["n", 2]), [1, 0], axis=1)
        g.input("im_shape", np.float32, ["n", 2])
        rows = g.op("Concat", values(1, 0.9), *(g.op("Div", one, factors) for one in corners), axis=1)
        g.output(rows, "boxes", np.float32, ["all", 6])
        g.output(g.op("Expand", np.int32(1), g.op("Shape", x, end=1)), "counts", np.int32, ["n"])
    else:
        parts = {
            "yolov5": [*centred, values(0.9, 0.1, 1, 0.2)],
            "yolov8": [*centred, values(0.1, 0.9, 0.2)],
            "end_to_end": [*corners, values(0.9, 1)],
        }[layout]
        count, width = {"yolov5": (3 * CELLS, 8), "yolov8": (CELLS, 7), "end_to_end": (300, 6)}[layout]
        copies = 1 if layout == "end_to_end" else 3  # Neighbouring anchors see the same thing.
        rows = g.op(
            "Mul",
            g.op("Unsqueeze", g.op("Concat", *parts, axis=1), [1]),
            np.float32(np.arange(count) < copies)[:, None],
        )
        rows = g.op("Transpose", rows, perm=[0, 2, 1]) if layout == "yolov8" else rows
        g.output(rows, "output0", np.float32, ["n", width, count] if layout == "yolov8" else ["n", count, width])
    g.metadata |= metadata or {}
    onnx.save(g.model(), path)
    return path


def ocr_graphs():
    models = {file.name: file.locate() for file in files("rapidocr") if file.suffix == ".onnx"}
    return {
        role: {"model": next(p for name, p in models.items() if f"_{role}" in name)} for role in ("det", "cls", "rec")
    }


LINES = ["Invoice 2041 is due on 3 March", "Total: 1,284.50 euros", "Please quote the number above", "Harbour Road 17"]


def rendered(lines=LINES, size=(900, 400), type_size=30, mode="RGB", background="white"):
    picture = Image.new(mode, size, background)
    font = ImageFont.load_default(type_size)
    ImageDraw.Draw(picture).multiline_text((30, 30), "\n".join(lines), "black", font, spacing=type_size)
    return picture


def segmenter(folder, **settings):
    import ultra_infer as ui

    settings = {"preprocess": [{"letterbox": {"size": [64, 64]}}, {"normalize": {}}]} | settings
    return ui.load(support.save(BY_COLOUR, folder / "segmenter.onnx"), task="segment", **settings)
