"""One runtime's side of generate.py, in that runtime's own environment: `generators.py NAME CHECKPOINT FOLDER`.

It loads, prints a line at its first token, and then times one generation for each line that it reads.
"""

import json
import os
import random
import sys
import time

from harness import THREADS, peak_memory

CONTEXT = 1280


def ours(backend, precision, checkpoint, folder):
    os.environ["ULTRA_INFER_CACHE"] = folder
    import ultra_infer as ui

    model = ui.load(checkpoint, backend=backend, precision=precision, threads=THREADS)

    def generate(prompt, count, tick):
        config = ui.GenerationConfig(max_new_tokens=count, temperature=0, ignore_eos=True, speculate=False)
        with model.session() as session:
            for _ in session.stream([prompt], config):
                tick(session.position - len(prompt))

    return generate


def onnxruntime_genai(checkpoint, folder):
    import onnxruntime_genai as genai

    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
    model = genai.Model(config)

    def generate(prompt, count, tick):
        settings = genai.GeneratorParams(model)
        settings.set_search_options(do_sample=False, min_length=len(prompt) + count, max_length=len(prompt) + count)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt)
        for index in range(count):
            generator.generate_next_token()
            tick(index + 1)

    return generate


def openvino_genai(checkpoint, folder):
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

    def generate(prompt, count, tick):
        ticker = Ticker()
        ticker.count, ticker.tick = 0, tick
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, do_sample=False)
        pipeline.generate(openvino.Tensor(numpy.array([prompt])), config, ticker)

    return generate


def llama_cpp(checkpoint, folder):
    import llama_cpp
    import numpy

    threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
    model = llama_cpp.Llama(f"{folder}/model.gguf", n_ctx=CONTEXT, flash_attn=True, verbose=False, **threads)

    def generate(prompt, count, tick):
        model.reset()
        for index in range(count):
            model.eval(prompt)
            logits = numpy.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), [model.n_vocab()])
            prompt = [int(logits.argmax())]
            tick(index + 1)

    return generate


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    name, *places = sys.argv[1:]
    runtime, precision = name.split()
    generate = globals()[runtime](*places) if runtime in globals() else ours(runtime, precision, *places)
    generate(list(range(1000, 1128)), 1, lambda count: None)
    print(file=answers)
    for line in sys.stdin:
        seed, length, new = json.loads(line)
        prompt = random.Random(seed).sample(range(1000, 30000), length)  # A new one, so that no cache has it.
        ticks, start = [], time.perf_counter()
        generate(prompt, new, lambda count, ticks=ticks: ticks.append((count, time.perf_counter())))
        (first, began), (last, ended) = ticks[0], ticks[-1]
        figures = {"prefill": length / (began - start), "decode": (last - first) / (ended - began or 1)}
        print(json.dumps(figures | {"memory": peak_memory()}), file=answers)


if __name__ == "__main__":
    main()
