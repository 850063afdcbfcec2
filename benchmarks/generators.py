"""One runtime's side of generate.py: `generators.py NAME CHECKPOINT FOLDER`, in that runtime's own environment.

It converts and loads, prints a line at its first token, and then times one generation for each line that it reads.
"""

import json
import os
import runpy
import sys
import time

THREADS, PROMPT, NEW = 2, list(range(1000, 1128)), 128


def ours(backend, precision, checkpoint, folder):
    os.environ["ULTRA_INFER_CACHE"] = folder
    import ultra_infer as ui

    model = ui.load(checkpoint, backend=backend, precision=precision, threads=THREADS)

    def generate(count, tick):
        config = ui.GenerationConfig(max_new_tokens=count, temperature=0, ignore_eos=True)
        with model.session() as session:
            stream = session.stream([PROMPT], config)
            for _ in stream:
                tick(session.position - len(PROMPT))

    return generate


def run_module(name, *arguments):
    sys.argv[1:] = arguments
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def onnxruntime_genai(checkpoint, folder):
    flags = ["-p", "int4", "-e", "cpu", "-c", f"{folder}/cache", "--extra_options", "hf_token=false"]
    run_module("onnxruntime_genai.models.builder", "-i", checkpoint, "-o", folder, *flags)
    import onnxruntime_genai as genai

    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
    model = genai.Model(config)

    def generate(count, tick):
        settings = genai.GeneratorParams(model)
        settings.set_search_options(do_sample=False, min_length=len(PROMPT) + count, max_length=len(PROMPT) + count)
        generator = genai.Generator(model, settings)
        generator.append_tokens(PROMPT)
        for index in range(count):
            generator.generate_next_token()
            tick(index + 1)

    return generate


def openvino_genai(checkpoint, folder):
    flags = ["--task", "text-generation-with-past", "--weight-format", "int8"]
    run_module("optimum.commands.optimum_cli", "export", "openvino", "--model", checkpoint, *flags, folder)
    import numpy
    import openvino
    import openvino_genai as genai

    pipeline = genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=THREADS)

    class Ticker(genai.StreamerBase):
        def write(self, token):
            self.count += 1
            self.tick(self.count)
            return genai.StreamingStatus.RUNNING

        def end(self):
            pass

    def generate(count, tick):
        ticker = Ticker()
        ticker.count, ticker.tick = 0, tick
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, do_sample=False)
        pipeline.generate(openvino.Tensor(numpy.array([PROMPT])), config, ticker)

    return generate


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The converters print.
    name, *places = sys.argv[1:]
    generate = globals()[name](*places) if name.endswith("genai") else ours(*name.split(), *places)
    generate(1, lambda count: None)
    print(file=answers)
    for _ in sys.stdin:
        ticks, start = [], time.perf_counter()
        generate(NEW, lambda count, ticks=ticks: ticks.append((count, time.perf_counter())))
        (first, began), (last, ended) = ticks[0], ticks[-1]
        print(json.dumps([len(PROMPT) / (began - start), (last - first) / (ended - began)]), file=answers)


if __name__ == "__main__":
    main()
