"""What many tests share. An area's own fixtures are in the modules beside this one."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import onnx.parser
from PIL import Image

import ultra_infer as ui

ENGINES = ("ort", "openvino")
ROOT = Path(__file__).parents[2]
RESNET, VIT = "microsoft/resnet-50", "google/vit-base-patch16-224"
GRANITE = "ibm-granite/granite-4.0-350m"
SMOLLM, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
RERANKER, TAGGER = "cross-encoder/ms-marco-MiniLM-L6-v2", "dslim/bert-base-NER"
SENTIMENT, FLAN = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "google/flan-t5-small"
TIES_ON_OPENVINO = "ignore:openvino may differ.*(equal values|equals the threshold)"
"""A filter for the warnings that a detector which chooses its own boxes rightly gets."""
DOUBLE = "double (float[n, 2] x) => (float[n, 2] y) { y = Add(x, x) }"


def photo(name):
    """One that scikit-image ships: chelsea, astronaut, coffee, rocket, camera, page, text and others."""
    from skimage import data

    return Image.fromarray(getattr(data, name)())


def model(text, opset=17):
    """An ONNX model from a graph in ONNX's text format."""
    opsets = [onnx.helper.make_opsetid("", opset)]
    graph = onnx.parser.parse_graph(text)
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=onnx.helper.find_min_ir_version_for(opsets))


def python(*arguments, env=None, **more):
    """Runs this interpreter in a process of its own."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600, **more)


def cli(*arguments, **more):
    """Runs `ultra-infer` as a user would."""
    return python("-m", "ultra_infer", *arguments, **more)


def save(text, path, opset=17):
    onnx.save(text if isinstance(text, onnx.ModelProto) else model(text, opset), path)
    return path


def runtime(source, backend=None, opset=17, **settings):
    """`source` is a graph as text, a model, or whatever `RuntimeOption` takes."""
    source = model(source, opset) if isinstance(source, str) else source
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return ui.Runtime(ui.RuntimeOption(source, backend=backend, **settings))


def infer(source, backend, inputs, opset=17, **settings):
    with runtime(source, backend, opset, **settings) as loaded:
        return loaded.infer(inputs)
