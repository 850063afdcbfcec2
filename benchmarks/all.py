"""Every benchmark, or those that are named. Run nothing else on the machine meanwhile."""

import datetime
import importlib
import importlib.util
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import harness
from generate import PEERS
from publish import RESULTS, publish
from ultra_infer.base.machine import cpu_name

NAMES = (
    "generate",
    "decoding",
    "drafting",
    "chats",
    "vision_language",
    "classify",
    "detect",
    "ocr",
    "text",
    "speech",
    "parts",
    "serve",
    "workers",
    "endurance",
    "batch",
    "capture",
    "overhead",
    "rules",
    "verifying",
)
_OURS = ("onnxruntime", "openvino", "pillow", "rapidocr", "torch", "transformers")
_DETECT_PACKAGES = ("av", "onnxruntime", "openvino", "pillow", "ultralytics-opencv-headless")
_VISION_PYTHON = Path(__file__).parents[1] / ".venv-vision" / "bin" / "python"
"""Ultralytics needs another torch than the other peers, so `detect` runs in the environment of its tests."""
_PEERS_OF = {"text": ("fastembed", "sentence-transformers"), "speech": ("ctranslate2", "faster-whisper")}
_PEERS = ("onnxruntime-genai", "openvino-genai", "llama-cpp-python")


def peer_versions():
    script = f"from importlib.metadata import version; print(*map(version, {_PEERS}))"
    return dict(zip(_PEERS, subprocess.check_output([PEERS, "-c", script], text=True).split(), strict=True))


def cpu():
    flags = Path("/proc/cpuinfo").read_text()
    kinds = (f"{'with' if f'_{name.lower()}' in flags else 'without'} {name}" for name in ("VNNI", "bf16"))
    return f"{cpu_name().replace('(R)', '').replace('Processor ', '')}, {' and '.join(kinds)}"


def main(names):
    for name in names:
        if name == "detect" and not importlib.util.find_spec("ultralytics"):
            subprocess.run([_VISION_PYTHON, __file__, name], check=True)
            continue
        harness.ROWS.clear()
        importlib.import_module(name).main()
        if not harness.ROWS:  # This machine lacks the device, so the stored figures stay.
            continue
        packages = _DETECT_PACKAGES if name == "detect" else (*_OURS, *_PEERS_OF.get(name, ()))
        versions = {one: version(one) for one in packages} | (peer_versions() if name == "generate" else {})
        run = {"date": str(datetime.date.today()), "cpu": cpu(), "threads": harness.THREADS, "versions": versions}
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        results[name] = run | {"rows": harness.ROWS}
        RESULTS.write_text(json.dumps({one: results[one] for one in NAMES if one in results}, indent=1) + "\n")
        publish()


if __name__ == "__main__":
    main(sys.argv[1:] or NAMES)
