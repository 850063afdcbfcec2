"""One runtime's side of the benchmarks of language models, in that runtime's own environment.

`generators.py NAME CHECKPOINT FOLDER CONTEXT [DRAFT]` loads, and prints a line at its first token. It then answers each
line that it reads, which names a method of `Timer` and its arguments. DRAFT is the draft model's checkpoint for us, and
its converted folder for a peer.
"""

import json
import os
import sys
import time

from harness import THREADS, peak_memory

TOKENS_OF_A_PEERS_DRAFT = 4


class Ours:
    def __init__(self, backend, precision, checkpoint, folder, context, draft=None):
        os.environ["ULTRA_INFER_CACHE"] = folder
        import ultra_infer as ui

        self._ui = ui
        options = {"draft": draft} if draft else {}
        self._model = ui.load(checkpoint, backend=backend, precision=precision, threads=THREADS, options=options)

    def generate(self, prompt, count, tick):
        config = self._ui.GenerationConfig(max_new_tokens=count, temperature=0, ignore_eos=True)
        with self._model.session() as session:
            for _ in session.stream([prompt], config):
                tick(session.position - len(prompt))

    def logits(self, tokens):
        return self._model.logits(tokens)


class OnnxRuntimeGenai:
    def __init__(self, checkpoint, folder, context):
        import onnxruntime_genai as genai

        config = genai.Config(folder)
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
        self._genai = genai
        self._model = genai.Model(config)

    def generate(self, prompt, count, tick):
        generator = self._generator(len(prompt) + count)
        generator.append_tokens(prompt)
        for index in range(count):
            generator.generate_next_token()
            tick(index + 1)

    def logits(self, tokens):
        generator = self._generator(len(tokens) + 1)
        generator.append_tokens(tokens)
        return generator.get_output("logits")[0]

    def _generator(self, length):
        settings = self._genai.GeneratorParams(self._model)
        settings.set_search_options(do_sample=False, min_length=length, max_length=length)
        return self._genai.Generator(self._model, settings)


class OpenVinoGenai:
    def __init__(self, checkpoint, folder, context, draft=None):
        import openvino_genai as genai

        threads = {"INFERENCE_NUM_THREADS": THREADS}
        drafting = {"draft_model": genai.draft_model(draft, "CPU", **threads)} if draft else {}
        self._genai = genai
        self._folder = folder
        self._settings = {"num_assistant_tokens": TOKENS_OF_A_PEERS_DRAFT} if draft else {}
        self._pipeline = genai.LLMPipeline(folder, "CPU", **threads, **drafting)

    def generate(self, prompt, count, tick):
        import numpy
        import openvino

        genai = self._genai

        class Ticker(genai.StreamerBase):
            tokens = 0

            def write(self, token):
                self.tokens += len(token) if isinstance(token, list) else 1
                tick(self.tokens)
                return genai.StreamingStatus.RUNNING

            def end(self):
                pass

        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, do_sample=False, **self._settings)
        self._pipeline.generate(openvino.Tensor(numpy.array([prompt])), config, Ticker())

    def logits(self, tokens):
        """The pipeline gives no logits, so its model runs on the engine's defaults, as it does there."""
        import numpy
        import openvino

        self._pipeline = None
        model = openvino.Core().compile_model(f"{self._folder}/openvino_model.xml", "CPU")
        inputs = {
            "input_ids": numpy.array([tokens]),
            "attention_mask": numpy.ones((1, len(tokens)), numpy.int64),
            "position_ids": numpy.arange(len(tokens))[None],
            "beam_idx": numpy.zeros(1, numpy.int32),
        }
        return model.create_infer_request().infer(inputs)[0][0]


class LlamaCpp:
    def __init__(self, checkpoint, folder, context):
        import llama_cpp

        settings = {"n_threads": THREADS, "n_threads_batch": THREADS, "flash_attn": True, "verbose": False}
        self._library = llama_cpp
        self._model = llama_cpp.Llama(f"{folder}/model.gguf", n_ctx=int(context), **settings)

    def generate(self, prompt, count, tick):
        self._model.reset()
        for index in range(count):
            prompt = [int(self._last_logits(prompt).argmax())]
            tick(index + 1)

    def logits(self, tokens):
        self._model.reset()
        return [self._last_logits([token]).copy() for token in tokens]

    def _last_logits(self, tokens):
        import numpy

        self._model.eval(tokens)
        pointer = self._library.llama_get_logits_ith(self._model.ctx, -1)
        return numpy.ctypeslib.as_array(pointer, [self._model.n_vocab()])


PEERS = {"onnxruntime_genai": OnnxRuntimeGenai, "openvino_genai": OpenVinoGenai, "llama_cpp": LlamaCpp}


class Timer:
    def __init__(self, runtime):
        self._runtime = runtime

    def generate(self, prompt, count):
        ticks = []
        start = time.perf_counter()
        self._runtime.generate(prompt, count, lambda tokens: ticks.append((tokens, time.perf_counter())))
        (first, began), (last, ended) = ticks[0], ticks[-1]
        decode = (last - first) / (ended - began or 1)
        return {"prefill": len(prompt) / (began - start), "decode": decode, "memory": peak_memory()}

    def save_logits(self, tokens, path):
        import numpy

        numpy.save(path, self._runtime.logits(tokens))


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    name, *places = sys.argv[1:]
    runtime, precision = name.split()
    timer = Timer(PEERS[runtime](*places) if runtime in PEERS else Ours(runtime, precision, *places))
    timer.generate(list(range(1000, 1128)), 1)
    print(file=answers)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(timer, method)(*arguments)), file=answers)


if __name__ == "__main__":
    main()
