"""Every benchmark, or those that are named. Run nothing else on the machine meanwhile."""

import importlib
import sys
from importlib.metadata import version

from harness import THREADS
from ultra_infer.core.machine import cpu_name

if __name__ == "__main__":
    engines = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "openvino"))
    print(f"{cpu_name()}, {THREADS} threads, {engines}. Each figure is a median, with its quartiles.")
    for name in sys.argv[1:] or ("overhead", "classify", "rules", "generate"):
        importlib.import_module(name).main()
