"""From a JPEG file to its label, beside hand-written scripts on each engine and Pillow."""

import tempfile
from functools import partial

import numpy as np
from PIL import Image

from harness import THREADS, alone, faster, onnx_file, race, ratios, report, tuned
from inputs import crops, photo

RESNET, VIT = "microsoft/resnet-50", "google/vit-base-patch16-224"
ORT, OPENVINO = "ONNX Runtime at fp32", "OpenVINO's defaults"
_MEAN, _STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def pixels(model, jpeg):
    image = Image.open(jpeg).convert("RGB")
    if model == VIT:
        values = np.asarray(image.resize((224, 224), Image.Resampling.BILINEAR), np.float32) / 127.5 - 1
    else:
        width, height = (256 * side // min(image.size) for side in image.size)
        left, top = (width - 224) // 2, (height - 224) // 2
        image = image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + 224, top + 224))
        values = (np.asarray(image, np.float32) / 255 - _MEAN) / _STD
    return {"pixel_values": np.ascontiguousarray(values.transpose(2, 0, 1)[None])}


def on_ort(model, jpeg):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(onnx_file(model), options)
    return lambda jpeg=jpeg: session.run(None, pixels(model, jpeg))[0][0]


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


def agreement(model, file, unseen):
    """For each picture that fp32 scores above 0.5, whether the tuned deployment gives its label."""
    script, label = on_ort(model, None), ours(file, None)
    scored = ((jpeg, script(jpeg)) for jpeg in unseen)
    return [label(jpeg) == logits.argmax() for jpeg, logits in scored if np.exp(logits - logits.max()).sum() < 2]


def main():
    with tempfile.TemporaryDirectory() as folder:
        jpeg, large, file = photo(folder), photo(folder, (4000, 3000)), f"{folder}/tuned.yaml"
        crops(f"{folder}/crops", 180, 0)
        unseen = crops(f"{folder}/unseen", 270, 1)
        for model, name, least in ((RESNET, "ResNet-50", 3), (VIT, "ViT", 2)):
            chosen = tuned(model, f"{folder}/crops", file, "--threads", THREADS, "--seconds", 600)
            rivals = {"tuned": partial(ours, file, jpeg), ORT: partial(on_ort, model, jpeg)}
            if model == RESNET:
                rivals |= {OPENVINO: partial(on_openvino, model, jpeg), "normalising": normalising}
                rivals["fastest"] = partial(ours, model, jpeg, backend="fastest")
            times = race(rivals)
            faster(f"{name}, tuned", times, "tuned", ORT, least, chosen)
            same = alone(agreement, model, file, unseen)
            detail = f"{sum(same)} of {len(same)} crops that `tune` never saw"
            report(f"{name}, tuned", "share of labels kept", [sum(same) / len(same)], ">= 0.98", detail)
            if model == RESNET:
                faster(f"{name}, tuned", times, "tuned", OPENVINO, 1.4)
                report(
                    f"{name}, tuned",
                    "share of the time that normalising takes",
                    ratios(times["normalising"], times["tuned"]),
                )
                faster(f"{name}, `fastest` at fp32", times, "fastest", ORT)
        times = race({"ours": partial(ours, RESNET, large, backend="fastest"), ORT: partial(on_ort, RESNET, large)})
        faster("ResNet-50 on 12 megapixels, fp32", times, "ours", ORT, 3)
