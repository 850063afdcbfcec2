"""Reading rendered pages with PP-OCR's models, beside RapidOCR."""

import difflib
import json
import logging
import tempfile
from functools import partial
from importlib.metadata import files
from pathlib import Path

from harness import THREADS, alone, faster, race, report, tuned
from inputs import pages

DEFAULTS, ON_OPENVINO = "RapidOCR's defaults", "RapidOCR on OpenVINO"


def models():
    found = [file for file in files("rapidocr") if file.suffix == ".onnx"]
    return {role: next(str(f.locate()) for f in found if f"_{role}" in f.name) for role in ("det", "cls", "rec")}


def theirs(engine, page=None):
    from rapidocr import EngineType, RapidOCR

    logging.getLogger("RapidOCR").disabled = True
    settings = {
        "EngineConfig.onnxruntime.intra_op_num_threads": THREADS,
        "EngineConfig.openvino.inference_num_threads": THREADS,
    }
    for role, path in models().items():
        settings |= {f"{role.title()}.model_path": path, f"{role.title()}.engine_type": EngineType(engine)}
    reader = RapidOCR(params=settings)
    return lambda page=page: list(reader(page).txts)


def ours(file, settings, page=None):
    import ultra_infer as ui

    task = ui.load(file, threads=THREADS, **settings)
    return lambda page=page: task.predict(page).text


def texts(make, paths):
    return ["\n".join(lines) for lines in map(make(), paths)]


def errors(got, expected):
    edits = difflib.SequenceMatcher(None, "\n".join(expected), "\n".join(got), autojunk=False).get_opcodes()
    return sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal")


def main():
    with tempfile.TemporaryDirectory() as folder:
        plain, file = Path(folder, "ocr.yaml"), f"{folder}/tuned.yaml"
        plain.write_text(json.dumps({"task": "ocr", "graphs": {role: {"model": m} for role, m in models().items()}}))
        pages(f"{folder}/pages", 8, 0)
        unseen = pages(f"{folder}/unseen", 8, 1)
        chosen = tuned(plain, f"{folder}/pages", file, "--threads", THREADS)
        makers = {DEFAULTS: partial(theirs, "onnxruntime"), ON_OPENVINO: partial(theirs, "openvino")}
        makers |= {"fp32": partial(ours, plain, {"backend": "fastest"}), "tuned": partial(ours, file, {})}
        times = race({name: partial(make, next(iter(unseen))) for name, make in makers.items()}, rounds=11)
        read = {name: alone(texts, make, list(unseen)) for name, make in makers.items()}
    truth = ["\n".join(lines) for lines in unseen.values()]
    faster("OCR, `fastest` at fp32", times, "fp32", DEFAULTS, 1.3)
    report(
        "OCR, `fastest` at fp32",
        "characters that differ from RapidOCR's",
        [errors(read["fp32"], read[DEFAULTS])],
        "<= 0",
    )
    faster("OCR, tuned", times, "tuned", DEFAULTS, 2, chosen)
    faster("OCR, tuned", times, "tuned", ON_OPENVINO, 1.3)
    wrong = {name: errors(read[name], truth) for name in (DEFAULTS, ON_OPENVINO)}
    detail = f"of {sum(map(len, truth)):,}; " + ", ".join(f"{name} {count}" for name, count in wrong.items())
    report("OCR, tuned", "character errors", [errors(read["tuned"], truth)], f"<= {min(wrong.values())}", detail)
