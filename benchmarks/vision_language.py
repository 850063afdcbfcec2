"""SmolVLM from a photo to its first token, with all of its tiles, beside transformers. And how its answers compare."""

import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

from PIL import Image

from harness import THREADS, alone, faster, has_bf16, race, report
from inputs import crops, photo

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is in this picture?"
ANSWER_TOKENS = 32
TARGETS_BY_LAYOUT = {"cpu": "<= 0.01", "accelerator": ""}


class Transformers:
    def __init__(self, dtype, splitting=True):
        import torch
        import transformers

        torch.set_num_threads(THREADS)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        pictures = transformers.Idefics3ImageProcessorPil.from_pretrained(MODEL, do_image_splitting=splitting)
        self._processor = transformers.Idefics3Processor(pictures, tokenizer, 64, chat_template=tokenizer.chat_template)
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
        self._text = self._processor.apply_chat_template(messages, add_generation_prompt=True)

    def answer(self, jpeg, count):
        """Return the greedy answer's tokens, and the logits from which each was picked."""
        inputs = self._processor(text=self._text, images=[Image.open(jpeg)], return_tensors="pt")
        settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        result = self._model.generate(**inputs, max_new_tokens=count, **settings)
        return result.sequences[0, -len(result.logits) :].tolist(), [row[0].float().numpy() for row in result.logits]


def theirs(dtype, jpeg):
    return partial(Transformers(dtype).answer, jpeg, 1)


def ours(jpeg):
    import ultra_infer as ui

    model = ui.load(MODEL, threads=THREADS, options={"image_splitting": True})
    model.kept_sessions = 0  # Else the second call would find the picture in the cache.
    return partial(model.predict, [Path(jpeg), QUESTION], ui.GenerationConfig(max_new_tokens=1))


def exact_answers(jpegs):
    reference = Transformers("float32", splitting=False)
    return {jpeg: reference.answer(jpeg, ANSWER_TOKENS) for jpeg in jpegs}


def compare_answers(answers, layout):
    """Return, for each token of transformers' answers, our KL divergence and whether we would have picked it too."""
    import ultra_infer as ui
    from ultra_infer.tasks.generate.benchmark import kl_divergence

    divergences, agreements = [], []
    with ui.load(MODEL, weight_layout=layout, options={"image_splitting": False}) as model:
        for jpeg, (tokens, expected) in answers.items():
            logits = model.logits_after([Path(jpeg), QUESTION], tokens[:-1])
            divergences += [kl_divergence([exact], [row]) for exact, row in zip(expected, logits, strict=True)]
            agreements += (logits.argmax(axis=1) == tokens).tolist()
    return divergences, agreements


def main():
    with tempfile.TemporaryDirectory() as folder:
        jpeg = photo(folder)
        # Where the CPU lacks bf16, transformers is slower in it, and beating that would prove nothing.
        dtypes = ["float32", "bfloat16"] if has_bf16() else ["float32"]
        rivals = {f"transformers at {name}": partial(theirs, name, jpeg) for name in dtypes}
        times = race(rivals | {"ours": partial(ours, jpeg)}, rounds=3)
        answers = alone(exact_answers, crops(f"{folder}/crops", 18, 0))
        compared = {layout: alone(compare_answers, answers, layout) for layout in TARGETS_BY_LAYOUT}
    for name in rivals:
        faster("SmolVLM first token", times, "ours", name, 2.5 if name.endswith(" float32") else None)
    for layout, (divergences, agreements) in compared.items():
        work = f"SmolVLM's answers, `weight_layout: {layout}`"
        detail = f"the best token is the same for {sum(agreements)} of {len(agreements)}"
        report(work, "KL from transformers at float32", [fmean(divergences)], TARGETS_BY_LAYOUT[layout], detail)
