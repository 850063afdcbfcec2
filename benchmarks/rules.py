"""Measures what the defect rules add to a model's first load, as a share of the rest of that load."""

import time
from unittest import mock

import ocr
from harness import THREADS, alone, onnx_file, report

CLASSIFIERS = ("microsoft/resnet-50", "google/vit-base-patch16-224")
BACKENDS = ("ort", "openvino")
ROUNDS = 3


def percent_added_by_rules(path, backend):
    """Load a model once, and return the rules' time as a percentage of the rest. Imports are not timed."""
    from ultra_infer import Runtime, RuntimeOption
    from ultra_infer.runtime import selection, single_backend

    apply_defect_rules = single_backend.apply_defect_rules
    rule_seconds = 0.0

    def timed_rules(*arguments):
        nonlocal rule_seconds
        start = time.perf_counter()
        result = apply_defect_rules(*arguments)
        rule_seconds += time.perf_counter() - start
        return result

    option = RuntimeOption(path, backend=backend, threads=THREADS, verify="off")
    selection.candidates(option)  # Probing imports the engine.
    with mock.patch.object(single_backend, "apply_defect_rules", timed_rules):
        start = time.perf_counter()
        Runtime(option)
        total_seconds = time.perf_counter() - start
    return 100 * rule_seconds / (total_seconds - rule_seconds)


def main():
    """Report the figure for each model on each backend. Every load has a fresh process, so that it is a first one."""
    models = {name: onnx_file(name) for name in CLASSIFIERS}
    models |= {f"PP-OCR's {role}": path for role, path in ocr.models().items()}
    for name, path in models.items():
        for backend in BACKENDS:
            percentages = [alone(percent_added_by_rules, path, backend) for _ in range(ROUNDS)]
            report(f"Loading {name} on {backend}", "% that the defect rules add", percentages, "<= 10")
