"""YOLO from a JPEG file to its objects beside Ultralytics, and on a 1080p video beside the bare model."""

import contextlib
import io
import statistics
import sys
import tempfile
from functools import partial
from importlib.metadata import files
from pathlib import Path

import numpy as np
from PIL import Image

from harness import THREADS, alone, faster, race, ratios, report

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # The tests know how to make a YOLO that finds something.

CLASSES = {index: f"class {index}" for index in range(80)}
OBJECTS = 8
"""The threshold is set so that the photo has this many."""
FRAMES = 90
VIDEO_SIZE = (1920, 1080)


def street_photo():
    """The photo of a bus that Ultralytics ships, of 810 by 1080 pixels."""
    return str(next(file for file in files("ultralytics-opencv-headless") if file.name == "bus.jpg").locate())


def export(folder, design):
    """Return a model of 640 by 640 with random weights, and the threshold that leaves `OBJECTS` in the photo."""
    import ultra_infer as ui
    from support.yolos import exported

    path = exported(Path(folder), design, size=640, names=CLASSES)
    with ui.load(path) as model:
        scores = model.predict(street_photo(), score_threshold=0.01, iou_threshold=0.7).scores
    return str(path), (scores[OBJECTS - 1] + scores[OBJECTS]) / 2


def load(path, threshold, backend):
    import ultra_infer as ui

    return ui.load(path, backend=backend, threads=THREADS, options={"score_threshold": threshold, "iou_threshold": 0.7})


def ours(path, threshold, backend):
    return partial(load(path, threshold, backend).predict, street_photo())


def theirs(path, threshold, **settings):
    from support.yolos import import_ultralytics

    model = import_ultralytics().YOLO(path)
    return partial(model.predict, street_photo(), conf=threshold, verbose=False, **settings)


def object_counts(path, threshold):
    """Ultralytics also returns the boxes that lie wholly in the padding, with no area. Those are not counted."""
    their_sizes = theirs(path, threshold)()[0].boxes.xywh[:, 2:]
    return len(ours(path, threshold, "fastest")().boxes), int((their_sizes > 0).all(1).sum())


def fastest_backend(path, threshold):
    return load(path, threshold, "fastest").backend_name


def write_clip(path):
    """Write a pan across the photo with a little noise, as H.264 at 30 frames and 6 megabits a second."""
    import av

    scene = Image.open(street_photo()).resize((2400, 3200), Image.Resampling.BICUBIC)
    noise = np.random.default_rng(0)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "veryfast"}, bit_rate=6_000_000)
        stream.width, stream.height = VIDEO_SIZE
        for number in range(FRAMES):
            left, top = 4 * number, 900 + 2 * number
            pixels = np.asarray(scene.crop((left, top, left + VIDEO_SIZE[0], top + VIDEO_SIZE[1])))
            pixels = (pixels + noise.integers(-3, 4, pixels.shape)).clip(0, 255).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def video_threshold(path, clip):
    import ultra_infer as ui

    with ui.frames(clip) as frames:
        return load(path, 0.01, None).predict(next(frames)).scores[OBJECTS]


def bare_model(path, backend, runs=FRAMES):
    import ultra_infer as ui

    runtime = ui.Runtime(ui.RuntimeOption(path, backend=backend, threads=THREADS))
    feed = {"images": np.random.default_rng(0).random((1, 3, 640, 640), np.float32)}

    def run():
        for _ in range(runs):
            runtime.infer(feed)

    return run


def whole_video(path, threshold, backend, clip, output):
    from ultra_infer.cli.videos import run_video

    model = load(path, threshold, backend)

    def run():
        with contextlib.redirect_stderr(io.StringIO()):
            assert run_video(model, clip, Path(output), as_json=False, every=1)

    return run


def measure_photo(folder, design, work):
    path, threshold = alone(export, folder, design)
    rivals = {
        "fastest": partial(ours, path, threshold, "fastest"),
        "ort": partial(ours, path, threshold, "ort"),
        "Ultralytics": partial(theirs, path, threshold),
    }
    if work == "masks":
        rivals["Ultralytics with `retina_masks`"] = partial(theirs, path, threshold, retina_masks=True)
    backend = alone(fastest_backend, path, threshold)
    rivals["bare"] = partial(bare_model, path, backend, runs=1)
    times = race(rivals, rounds=15, seconds=0.6)
    detail = "on {}; {} and {} objects".format(backend, *alone(object_counts, path, threshold))
    faster(f"YOLO11n, {work}, `fastest`", times, "fastest", "Ultralytics", 1.3, detail)
    if work == "masks":
        faster(f"YOLO11n, {work}, `fastest`", times, "fastest", "Ultralytics with `retina_masks`")
    faster(f"YOLO11n, {work}, on ort", times, "ort", "Ultralytics")
    faster(
        f"YOLO11n, {work}, the bare model alone", times, "bare", "Ultralytics", detail="the most that is within reach"
    )


def measure_video(path, clip, folder):
    threshold = alone(video_threshold, path, clip)
    backend = alone(fastest_backend, path, threshold)
    rivals = {
        "bare": partial(bare_model, path, backend),
        "JSON lines": partial(whole_video, path, threshold, backend, clip, f"{folder}/out.jsonl"),
        "a drawn video": partial(whole_video, path, threshold, backend, clip, f"{folder}/out.mp4"),
    }
    times = race(rivals, rounds=5)
    for output in ("JSON lines", "a drawn video"):
        rates = (FRAMES / statistics.median(times[name]) for name in (output, "bare"))
        detail = "{:.1f} and {:.1f} frames/s on {}".format(*rates, backend)
        work = f"YOLO11n, 1080p to {output}"
        report(work, "share of the bare model's rate", ratios(times["bare"], times[output]), ">= 0.85", detail)


def main():
    with tempfile.TemporaryDirectory() as folder:
        measure_photo(folder, "yolo11n", "boxes")
        measure_photo(folder, "yolo11n-seg", "masks")
        write_clip(clip := f"{folder}/clip.mp4")
        measure_video(f"{folder}/yolo11n.onnx", clip, folder)
