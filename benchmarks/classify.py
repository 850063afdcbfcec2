"""From a JPEG file to its label, beside a hand-written ONNX Runtime and Pillow script."""

import tempfile
from functools import partial

import numpy as np
from PIL import Image

from harness import THREADS, onnx_file, photo, race, ratios, spread

MODEL = "microsoft/resnet-50"


def by_hand(path, jpeg):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options)
    mean, std = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

    def call():
        image = Image.open(jpeg).convert("RGB")
        width, height = (256 * side // min(image.size) for side in image.size)
        left, top = (width - 224) // 2, (height - 224) // 2
        image = image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + 224, top + 224))
        pixels = ((np.asarray(image, np.float32) / 255 - mean) / std).transpose(2, 0, 1)[None]
        return session.run(None, {"pixel_values": np.ascontiguousarray(pixels)})[0].argmax()

    return call


def ours(precision, jpeg):
    import ultra_infer as ui

    task = ui.load(MODEL, backend="fastest", precision=precision, threads=THREADS)
    print(f"fastest in {precision} is {task.backend_name}", flush=True)
    return partial(task.predict, jpeg)


def main():
    import ultra_infer as ui
    from ultra_infer_openvino import OpenVinoBackend

    offered = OpenVinoBackend.probe(ui.RuntimeOption()).devices["cpu"].precisions
    precisions = [name for name in ("fp32", "bf16") if name in offered]
    with tempfile.TemporaryDirectory() as folder:
        jpeg = photo(folder)
        rivals = {name: partial(ours, name, jpeg) for name in precisions}
        times = race({"script": partial(by_hand, onnx_file(MODEL), jpeg), **rivals})
    print(f"JPEG to label, the script: {spread(times['script'], 1e3)} ms")
    for name in precisions:
        speed = spread(ratios(times["script"], times[name]))
        print(f"JPEG to label, ours in {name}: {spread(times[name], 1e3)} ms, {speed} times as fast")


if __name__ == "__main__":
    main()
