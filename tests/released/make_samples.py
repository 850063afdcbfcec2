"""Have a release write its sample files, and record what the tests in this folder see on it.

Run it with the Python of a checkout of the release, which needs the `dev` extra:

    RELEASE/.venv-dev/bin/python tests/released/make_samples.py format-2

Do that when a release changes a stored format or adds to the public surface, after adding its new keys and files to
the tables here. A format's folder is written once and never edited. If it exists, only the tests that have no expected
value yet are recorded, so a new test is added by running this with the release that wrote the folder. Further
arguments go to pytest.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from running import INPUTS, TASKS, deployment_of, output_of, sine_fingerprint
from toy_models import VOCABULARY, write_checkpoints, write_font, write_graphs, write_json

HERE = Path(__file__).absolute().parent
STEPS = "preprocess: [{resize: {size: [16, 16]}}, {normalize: {}}]"

DEPLOYMENTS = {
    "tensor": "model: ../models/perceptron.onnx",
    "chain": """
graphs:
  front: {model: ../models/perceptron.onnx, inputs: [x]}
  back: {model: ../models/negation.onnx, outputs: [z]}
dumps: [front]""",
    "classify": f"task: classify\nmodel: ../models/colours.onnx\nlabels: colours.txt\n{STEPS}",
    "detect": "model: ../models/detector.onnx",
    "segment": """
task: segment
model: ../models/segmenter.onnx
labels: [red, green, blue]
preprocess: [{letterbox: {size: [6, 6], fill: 0}}, {normalize: {}}]""",
    "ocr": """
task: ocr
graphs:
  det: {model: ../models/ocr/det.onnx}
  cls: {model: ../models/ocr/cls.onnx}
  rec: {model: ../models/ocr/rec.onnx}
options: {font: squares.ttf, min_side: 96, unclip_ratio: 0.3}""",
    "embed": "model: ../models/encoder\noptions: {prefix: 1.50}",
    "generate": "model: ../models/llama\nprecision: fp32",
    "diffuse": "model: ../models/pipeline\noptions: {steps: 3, seed: 1, negative_prompt: 0.50}",
    "every-key": """
version: 1
name: 007
task: Classify
model: ../models/biased.onnx
revision:  # Only a hub model has one.
backend: ORT
device: CPU
precision: FP32
threads: 1
shapes:
  x: {min: [1, 3, 16, 16], opt: [2, 3, 16, 16], max: [4, 3, 16, 16]}
backend_options:
  ort: {graph_optimization_level: 1}
defects: ignore
graphs:
  model: {inputs: [x, bias], outputs: [y], threads: 2}
residency: prefetch
prefetch: {factor: 2.0, margin_bytes: 1000}
program_cache: [model]
host_tensors: ../models/bias.safetensors
dumps: [y]
hpi_config: {auto_config: false}
batch_size: 4
preprocess:
  - resize: {shorter_side: 20, longer_side: 40, multiple_of: 2, interpolation: bicubic, library: pillow}
  - center_crop: {size: [12, 14]}
  - pad: {size: [16, 16], center: true, fill: 30}
  - normalize: {scale: 0.01, mean: [0.4, 0.5, 0.6], std: [0.5, 0.25, 0.5]}
  - layout: {axes: nchw, channels: bgr}
labels: colours.txt
options: {top_k: 2, activation: sigmoid, channel_order: rgb, reduce_jpeg: false}
serve: {max_wait_ms: 1, max_queue: 8, max_body_bytes: 100000, max_tensor_bytes: 100000, concurrency: 2}
rebuild: true""",
    "hpi-config": f"""
task: classify
model: ../models/colours.onnx
{STEPS}
hpi_config:
  backend: onnxruntime
  auto_config: false
  auto_paddle2onnx: false
  backend_config:
    cpu_num_threads: 1
    precision: fp32
    use_dynamic_shapes: true
    dynamic_shapes: {{x: [[1, 3, 16, 16], [1, 3, 16, 16], [2, 3, 16, 16]]}}""",
    "several-graphs": """
task: ocr
backend: ort
threads: 1
graphs:
  det: {model: ../models/ocr/det.onnx, backend: openvino, precision: fp32, outputs: [map]}
  cls: {model: ../models/ocr/cls.onnx, inputs: [x], defects: ignore, device: cpu}
  rec: {model: ../models/ocr/rec.onnx, backend_options: {ort: {graph_optimization_level: 0}}}
residency: on_demand
labels: [1, 2, 3]
options: {min_side: 96, unclip_ratio: 0.3}""",
    "numbers-as-labels": f"task: classify\nmodel: ../models/colours.onnx\nlabels: [007, 1.50, no]\n{STEPS}",
    # The model can only say 007. A stop text of 7 would leave 00 in the answer.
    "number-as-stop": f"""
model: ../models/llama
precision: fp32
options:
  stop: [007]
  logit_bias: {{{VOCABULARY.index("007")}: 100}}""",
}

EXPORTS = {
    **{task: [deployment_of(task)] for task in TASKS if task != "generate"},
    "generate": ["models/llama"],
    "vision-language": ["models/idefics3", "--precision", "fp32"],
    "checkpoint": ["models/resnet"],
    "parts": [deployment_of("tensor"), "--parts", "2"],
    "classify-parts": [deployment_of("classify"), "--parts", "2"],
    "every-key": ["deployments/every-key.yaml"],
}

TUNINGS = {
    "classify-int8": [deployment_of("classify"), "inputs/photos", "--precision", "int8"],
    "ocr": [deployment_of("ocr"), INPUTS["ocr"]],
    "tensor": [deployment_of("tensor"), "inputs/arrays"],
    "generate": [deployment_of("generate"), INPUTS["generate"]],
}

SAMPLING = ["--option", "temperature=2", "--option", "min_p=0", "--option", "top_p=1"]
JOBS = {
    "classify": ["deployments/every-key.yaml", "inputs/photos", "--option", "top_k=3"],
    "classify-defaults": [deployment_of("classify"), "inputs/files.csv"],
    "exported": ["exports/classify", "inputs/files.csv"],
    "detect": [deployment_of("detect"), "inputs/files.csv", "--option", "score_threshold=0.3"],
    "segment": [deployment_of("segment"), "inputs/thumbnails.tsv"],
    "ocr": [deployment_of("ocr"), "inputs/pages.jsonl"],
    "tensor": [deployment_of("tensor"), "inputs/arrays"],
    "chain": [deployment_of("chain"), "inputs/arrays"],
    "embed": [deployment_of("embed"), "inputs/texts.csv"],
    "diffuse": [deployment_of("diffuse"), "inputs/paintings.jsonl"],
    "resnet": ["models/resnet", "inputs/files.csv"],
    "vit": ["models/vit", "inputs/files.csv"],
    "llama": [deployment_of("generate"), "inputs/prompts.jsonl", *SAMPLING],
    "llama-int8": ["models/llama", "inputs/prompts.jsonl"],
    "llama-int4": ["models/llama", "inputs/prompts.jsonl", "--precision", "int4"],
    "llama-fp16": ["models/llama", "inputs/prompts.jsonl", "--precision", "fp16"],
    "mistral": ["models/mistral", "inputs/prompts.jsonl", "--precision", "fp32"],
    "qwen2": ["models/qwen2", "inputs/prompts.jsonl", "--precision", "fp32"],
    "qwen3": ["models/qwen3", "inputs/prompts.jsonl", "--precision", "fp32"],
    "idefics3": ["models/idefics3", "inputs/questions.csv", "--precision", "fp32"],
}

ROWS_FILES = {
    "files.csv": "key,file\nfirst,photos/0.png\n,photos/1.png\nThird one,photos/2.png\n4,photos/more/7.png\n",
    "thumbnails.tsv": "key\tfile\na\tthumbnail.png\nb\tthumbnail.png\n",
    "pages.jsonl": '{"file": "page.png"}\n{"key": "again", "file": "page.png"}\n',
    "texts.csv": 'key,prompt\nfirst,two rivers\nempty,\n,"a town, a bridge"\n007,1.50\nempty too,\nlast,salt\n',
    "questions.csv": "prompt,file,seed\nwhat is this,photos/0.png,1\nand this,photos/1.png,2\n",
    "prompts.jsonl": """{"key": "first", "prompt": "name a river", "seed": 1}
{"prompt": [{"role": "user", "content": "name a town"}], "seed": 2}
{"key": "third", "prompt": "name a river", "seed": 3}
{"prompt": [{"role": "system", "content": "be brief"}, {"role": "user", "content": "name a hill"}], "seed": 4}
""",
    "paintings.jsonl": """{"key": "kite", "prompt": "a red kite", "seed": 1}
{"prompt": "a boat", "noise": "noise.npy", "steps": 2}
{"key": "Blue kite", "prompt": "a blue kite", "seed": 2, "steps": 4}
{"prompt": "a ship", "noise": "noise.npy"}
""",
}


def write_inputs(folder: Path) -> None:
    """Save made-up pictures, arrays and rows files."""
    random = np.random.default_rng(0)
    (folder / "photos" / "more").mkdir(parents=True)
    (folder / "arrays").mkdir()
    for index in range(8):
        picture = Image.new("RGB", (48, 36), tuple(np.roll([230, 90 + 5 * index, 30], index).tolist()))
        picture.paste(tuple(random.integers(0, 256, 3).tolist()), (4, 6, 20, 18))
        picture.save(folder / "photos" / ("more/7.png" if index == 7 else f"{index}.png"))
    for index in range(4):
        np.savez(folder / "arrays" / f"{index}.npz", x=random.standard_normal((1, 4), np.float32))
    thumbnail = Image.new("RGB", (6, 4), (200, 40, 10))
    thumbnail.paste((20, 60, 240), (3, 0, 6, 2))
    thumbnail.save(folder / "thumbnail.png")
    page = Image.new("RGB", (128, 96), "white")
    for top, colours in {16: ("red", "lime", "blue"), 56: ("blue", "red", "lime")}.items():
        for index, colour in enumerate(colours):
            page.paste(colour, (16 + 32 * index, top, 48 + 32 * index, top + 20))
    page.save(folder / "page.png")
    np.save(folder / "noise.npy", random.standard_normal((3, 4, 4), np.float32))
    for name, text in ROWS_FILES.items():
        (folder / name).write_text(text)


def write_deployments(folder: Path) -> None:
    folder.mkdir()
    for name, text in DEPLOYMENTS.items():
        (folder / f"{name}.yaml").write_text(text.lstrip() + "\n")
    (folder / "colours.txt").write_text("red\n\n  green \nblue sky\n")
    write_font(folder / "squares.ttf")


def write_interrupted_job(name: str, arguments: list[str]) -> None:
    """Run a job, and leave it as a kill in the middle of a line would."""
    results = Path("jobs", name, "results.jsonl")
    command = ["batch", *arguments, "--backend", "ort", "--output", results.as_posix()]
    output_of(*command)
    write_json(results.with_name("command.json"), command)
    lines = results.read_text().splitlines(keepends=True)
    half = len(lines) // 2
    kept = "".join(lines[:half])
    results.write_text(kept + lines[half][:20])
    for path in results.parent.glob("*.files/*"):
        if f"/{path.name}" not in kept:
            path.unlink()
    results.with_name(f".{results.name}.lock").unlink(missing_ok=True)


def write_prepared_cache(folder: Path) -> None:
    """Keep a cache's converted models. Its other entries hold for one machine only."""
    cache = Path(os.environ["ULTRA_INFER_CACHE"])
    for entry in cache.glob("models/*/.manifest.json"):
        if json.loads(entry.read_text())["label"].endswith("resnet"):
            copy = shutil.copytree(entry.parent, folder / "models" / entry.parent.name)
            manifest = copy / entry.name
            manifest.write_text(manifest.read_text().replace(f"{Path.cwd()}/", ""))


def write_samples() -> None:
    """Fill the working folder."""
    write_graphs(Path("models"))
    write_checkpoints(Path("models"))
    write_inputs(Path("inputs"))
    write_deployments(Path("deployments"))
    for name, arguments in EXPORTS.items():
        output_of("export", *arguments, "--output", f"exports/{name}")
    for name, arguments in TUNINGS.items():
        output_of("tune", *arguments, "--backend", "ort", "--seconds", 0, "--output", f"tuned/{name}.yaml")
    output_of("trace", deployment_of("classify"), INPUTS["classify"], "--backend", "ort", "--output", "trace")
    for name, arguments in JOBS.items():
        write_interrupted_job(name, arguments)
    write_json(Path("jobs", "machine.json"), {"sine_fingerprint": sine_fingerprint()})
    write_prepared_cache(Path("cache"))


def check_portable(folder: Path, local_folders: list[str]) -> None:
    for path in folder.rglob("*"):
        if path.is_file() and any(local.encode() in path.read_bytes() for local in local_folders):
            raise SystemExit(f"{path} holds a path of this machine")


def main(name: str, *pytest_arguments: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ULTRA_INFER_CACHE"] = f"{scratch}/cache"
        if not (HERE / name).exists():
            draft = Path(scratch, name)
            draft.mkdir()
            with contextlib.chdir(draft):
                write_samples()
            shutil.copytree(draft, HERE / name)
        # The folder above has a conftest.py that imports today's internals, which the release may not have.
        command = [sys.executable, "-m", "pytest", HERE, "--confcutdir", HERE, *pytest_arguments]
        recorded = subprocess.run(command, cwd=scratch, env=os.environ | {"RECORD_RELEASED_FORMAT": name})
    check_portable(HERE / name, [f"{tempfile.gettempdir()}/", f"{Path.home()}/", str(HERE)])
    sys.exit(recorded.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
