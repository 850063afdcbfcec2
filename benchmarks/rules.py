"""What the defect rules add to a first load: their own time, over that of the rest of the load, imports aside."""

import time
from importlib.metadata import files
from unittest import mock

from harness import THREADS, onnx_file, process, spread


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
    models |= {file.stem: str(file.locate()) for file in files("rapidocr") if file.suffix == ".onnx"}
    for name, path in models.items():
        for backend in ("ort", "openvino"):
            shares = []
            for _ in range(5):
                with process() as pool:
                    shares.append(pool.submit(added, path, backend).result())
            print(f"the rules add {spread(shares, 100)} % to loading {name} on {backend}")


if __name__ == "__main__":
    main()
