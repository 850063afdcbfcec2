"""What the defect rules add to a first load: their own time, over that of the rest of the load, imports aside."""

import time
from unittest import mock

import ocr
from harness import THREADS, alone, onnx_file, report


def added(path, backend):
    import ultra_infer as ui
    from ultra_infer.runtime import loading, selection

    option, spent, real = ui.RuntimeOption(path, backend=backend, threads=THREADS), [], loading.apply_defects

    def timed(*arguments):
        start = time.perf_counter()
        result = real(*arguments)
        spent.append(time.perf_counter() - start)
        return result

    selection.candidates(option)
    load = ui.Runtime
    with mock.patch.object(loading, "apply_defects", timed):
        start = time.perf_counter()
        load(option)
        return sum(spent) / (time.perf_counter() - start - sum(spent))


def main():
    models = {name: onnx_file(name) for name in ("microsoft/resnet-50", "google/vit-base-patch16-224")}
    models |= {f"PP-OCR's {role}": path for role, path in ocr.models().items()}
    for name, path in models.items():
        for backend in ("ort", "openvino"):
            shares = [100 * alone(added, path, backend) for _ in range(3)]
            report(f"Loading {name} on {backend}", "% that the defect rules add", shares, "<= 10")
