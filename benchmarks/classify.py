"""From a JPEG file to its label, beside hand-written scripts on each engine and Pillow."""

import tempfile
from functools import partial

import numpy as np
from PIL import Image

from harness import THREADS, alone, faster, has_bf16, onnx_file, race, ratios, report, tuned
from inputs import crops, photo

RESNET, VIT = "microsoft/resnet-50", "google/vit-base-patch16-224"
ORT, OPENVINO = "ONNX Runtime at fp32", "OpenVINO's defaults"
_REDUCED_SIDE = 256
"""Reduced decoding keeps at least this many pixels on a JPEG's shorter side, which the script then scales to."""
_MEAN, _STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def pixels(model, jpeg, reduced=False):
    image = Image.open(jpeg)
    if reduced:
        image.draft("RGB", (_REDUCED_SIDE, _REDUCED_SIDE))
    image = image.convert("RGB")
    if model == VIT:
        values = np.asarray(image.resize((224, 224), Image.Resampling.BILINEAR), np.float32) / 127.5 - 1
    else:
        width, height = (256 * side // min(image.size) for side in image.size)
        left, top = (width - 224) // 2, (height - 224) // 2
        image = image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + 224, top + 224))
        values = (np.asarray(image, np.float32) / 255 - _MEAN) / _STD
    return {"pixel_values": np.ascontiguousarray(values.transpose(2, 0, 1)[None])}


def on_ort(model, jpeg, reduced=False):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(onnx_file(model), options)
    return lambda jpeg=jpeg: session.run(None, pixels(model, jpeg, reduced))[0][0]


def on_openvino(model, jpeg):
    import openvino

    compiled = openvino.Core().compile_model(onnx_file(model), "CPU", {"INFERENCE_NUM_THREADS": THREADS})
    return lambda: compiled(pixels(model, jpeg))[0].argmax()


def ours(source, jpeg, **settings):
    import ultra_infer as ui

    task = ui.load(source, threads=THREADS, **settings)
    return lambda jpeg=jpeg: task.predict(jpeg).label_ids[0]


def normalising():
    from ultra_infer.media.preprocess import Preprocessor
    from ultra_infer.media.steps import Normalize, Step

    return partial(Preprocessor([Step(normalize=Normalize())]), Image.new("RGB", (224, 224)))


def agreement(model, source, unseen, settings):
    """For each picture that fp32 scores above 0.5, whether the deployment gives its label."""
    script, label = on_ort(model, None), ours(source, None, **settings)
    scored = ((jpeg, script(jpeg)) for jpeg in unseen)
    return [label(jpeg) == logits.argmax() for jpeg, logits in scored if np.exp(logits - logits.max()).sum() < 2]


def report_labels(work, model, source, unseen, **settings):
    same = alone(agreement, model, source, unseen, settings)
    report(work, "share of labels kept", [sum(same) / len(same)], ">= 0.98", f"{sum(same)} of {len(same)} unseen crops")


def measure_resnet(folder, jpeg, unseen):
    file = f"{folder}/tuned.yaml"
    crops(f"{folder}/crops", 360, 0)
    chosen = tuned(RESNET, f"{folder}/crops", file, "--threads", THREADS, "--seconds", 600)
    rivals = {
        "tuned": partial(ours, file, jpeg),
        "fastest": partial(ours, RESNET, jpeg, backend="fastest"),
        ORT: partial(on_ort, RESNET, jpeg),
        OPENVINO: partial(on_openvino, RESNET, jpeg),
        "normalising": normalising,
    }
    if has_bf16():
        rivals["bf16"] = partial(ours, RESNET, jpeg, backend="openvino", precision="bf16")
    times = race(rivals)
    work = "ResNet-50, tuned"
    faster(work, times, "tuned", ORT, 3, chosen)
    report_labels(work, RESNET, file, unseen)
    faster(work, times, "tuned", OPENVINO, 1.4)
    report(work, "share of the time that normalising takes", ratios(times["normalising"], times["tuned"]))
    faster("ResNet-50, `fastest` at fp32", times, "fastest", ORT)
    if has_bf16():
        faster("ResNet-50 at bf16", times, "bf16", ORT)
        report_labels("ResNet-50 at bf16", RESNET, RESNET, unseen, backend="openvino", precision="bf16")


def measure_vit(jpeg, unseen):
    work = "ViT at int8, not calibrated"
    times = race({"int8": partial(ours, VIT, jpeg, precision="int8"), ORT: partial(on_ort, VIT, jpeg)})
    faster(work, times, "int8", ORT, 2)
    report_labels(work, VIT, VIT, unseen, precision="int8")


def measure_large_photo(jpeg):
    """We decode a large JPEG at a reduced size. One peer does so too, and the other shows what that gains."""
    reduced = f"{ORT} with reduced decoding"
    rivals = {
        "ours": partial(ours, RESNET, jpeg, backend="fastest"),
        reduced: partial(on_ort, RESNET, jpeg, reduced=True),
        ORT: partial(on_ort, RESNET, jpeg),
    }
    times = race(rivals)
    work = "ResNet-50 on 12 megapixels, fp32"
    faster(work, times, "ours", reduced)
    faster(work, times, "ours", ORT, detail="the peer decodes the whole JPEG")


def main():
    with tempfile.TemporaryDirectory() as folder:
        jpeg = photo(folder)
        unseen = crops(f"{folder}/unseen", 270, 1)
        measure_resnet(folder, jpeg, unseen)
        measure_vit(jpeg, unseen)
        measure_large_photo(photo(folder, (4000, 3000)))
