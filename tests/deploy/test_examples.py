"""Each file in configs/, run as its comments say."""

import contextlib
import shutil

import numpy as np
import pytest

import support
import ultra_infer as ui
from support import pictures, speech
from support.gpu import faked

BRIEF = ui.GenerationConfig(temperature=0, max_new_tokens=40)
WITH_A_CLOCK = ui.GenerationConfig(tools=[{"name": "get_time", "description": "Get the present time."}])


def classifies(task, cat):
    return task.predict(cat).labels[0] == "Egyptian cat"


def embeds(task, cat):
    cat, kitten, tax = task.batch_predict(["a cat", "a kitten", "income tax"])
    return cat @ kitten > 0.7 > 0.3 > cat @ tax


def embeds_pictures(task, cat):
    whole, part, rocket = task.batch_predict(
        [cat, support.photo("chelsea").crop((40, 0, 400, 280)), support.photo("rocket")]
    )
    return whole @ part > 0.7 > 0.3 > whole @ rocket


CHECKS = {
    "tensor": lambda task, cat: task.predict(task.example())["logits"].shape == (1, 1000),
    "chain": lambda task, cat: task.predict(task.example())["logits"].shape == (1, 1000),
    "chat": lambda task, cat: "paris" in task.predict("What is the capital of France?", BRIEF).text.lower(),
    "agent": lambda task, cat: task.predict("What time is it?", WITH_A_CLOCK).tool_calls[0].name == "get_time",
    "vision-chat": lambda task, cat: "cat" in task.predict([cat, "What animal is this?"], BRIEF).text.lower(),
    "detect": lambda task, cat: task.predict(cat).labels[0] == "cat",
    "segment": lambda task, cat: task.predict(pictures.planted((9, 9), (0, 0, 9, 9), "blue")).labels == {2: "sky"},
    "ocr": lambda task, cat: task.predict(pictures.rendered()).text == pictures.LINES,
    "embed": embeds,
    "embed-image": embeds_pictures,
    "rerank": lambda task, cat: task.predict({"query": "cats", "documents": ["tax", "Cats purr."]}).indices == [1, 0],
    "transcribe": lambda task, cat: "young man" in task.predict(speech.short_file()).text,
    "diffuse": lambda task, cat: 10 < np.asarray(task.predict(None)).std() < 100,
}
NAMES = sorted(path.stem for path in (support.ROOT / "configs").glob("*.yaml"))
LIVE = ("agent", "ocr", "diffuse", "vision-chat", "ascend", "tensorrt", "detect")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.live] * (n in LIVE)) for n in NAMES])
def test_the_example_runs(name, cat, tmp_path):
    path, models = shutil.copy(support.ROOT / "configs" / f"{name}.yaml", tmp_path), tmp_path / "models"
    models.mkdir()
    support.save(pictures.BY_COLOUR, models / "segmenter.onnx")
    for own in pictures.ocr_graphs().values() if name == "ocr" else ():
        shutil.copy(own["model"], models)
    if name == "chain":
        support.cli("export", support.RESNET, "--parts", 2, "--output", models / "resnet", check=True)
    unlike = {"precision": "fp32"} if name == "tensorrt" else {}  # The fake GPU's float16 takes minutes.
    with faked() if name == "tensorrt" else contextlib.nullcontext(), ui.load(path, **unlike) as task:
        assert CHECKS.get(name, embeds if task.task == "embed" else classifies)(task, cat)
