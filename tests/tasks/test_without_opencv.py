"""Only OCR needs OpenCV, though the loader imports every task. Each test starts a Python that has not imported it."""

import subprocess
import sys

import pytest

import support

HIDE_OPENCV = "import sys; sys.modules['cv2'] = None"


@pytest.fixture
def folder(tmp_path):
    support.save("g (float[n, 3, h, w] x) => (float[n, 3, h, w] y) { y = Neg(x) }", tmp_path / "model.onnx")
    return tmp_path


def run_python(folder, *lines):
    command = [sys.executable, "-c", "\n".join(lines)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False, timeout=120)


def test_loading_a_bare_model_does_not_import_opencv(folder):
    done = run_python(
        folder,
        "import sys, ultra_infer",
        "ultra_infer.load('model.onnx', backend='ort')",
        "print('ultra_infer.tasks.ocr.task' in sys.modules, 'cv2' in sys.modules)",
    )
    assert done.stdout.split() == ["True", "False"], done.stderr


def test_without_opencv_a_bare_model_loads_with_no_warning(folder):
    done = run_python(
        folder,
        HIDE_OPENCV,
        "import logging, ultra_infer",
        "logging.basicConfig(level=logging.WARNING, stream=sys.stdout)",
        "print(ultra_infer.load('model.onnx', backend='ort').task)",
    )
    assert done.stdout == "tensor\n", done.stderr


def test_without_opencv_the_ocr_task_says_what_to_install(folder):
    (folder / "ocr.yaml").write_text("task: ocr\ngraphs: {det: {model: model.onnx}, rec: {model: model.onnx}}")
    done = run_python(folder, HIDE_OPENCV, "import ultra_infer", "ultra_infer.load('ocr.yaml', backend='ort')")
    assert "UnsupportedError: OCR needs OpenCV. Run: pip install 'ultra-infer[ocr]'" in done.stderr
