"""Measures what the defect rules add to a model's first load, as a share of the rest of that load."""

import statistics
import time
from unittest import mock

import ocr
from harness import THREADS, alone, onnx_file, report

CLASSIFIERS = ("microsoft/resnet-50", "google/vit-base-patch16-224")
BACKENDS = ("ort", "openvino")
ROUNDS = 7


def load_seconds(path, backend):
    """Load a model once, and return the time that the rules take and that of the rest. Imports are not timed."""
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
    return rule_seconds, total_seconds - rule_seconds


def main():
    """Report the figure for each model on each backend. Every load has a fresh process, so that it is a first one."""
    models = {name: onnx_file(name) for name in CLASSIFIERS}
    models |= {f"PP-OCR's {role}": path for role, path in ocr.models().items()}
    for name, path in models.items():
        for backend in BACKENDS:
            rounds = [alone(load_seconds, path, backend) for _ in range(ROUNDS)]
            percentages = [100 * rules / rest for rules, rest in rounds]
            rules_ms, rest_ms = (1000 * statistics.median(seconds) for seconds in zip(*rounds, strict=True))
            detail = f"{rules_ms:.0f} ms added to {rest_ms:.0f}"
            report(f"Loading {name} on {backend}", "% that the defect rules add", percentages, "<= 10", detail)
