"""SmolVLM from a photo to its first token, with all of its tiles, beside transformers."""

import tempfile
from functools import partial
from pathlib import Path

from PIL import Image

from harness import THREADS, faster, race, tuned
from inputs import crops, photo

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is in this picture?"


def theirs(dtype, jpeg):
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    pictures = transformers.Idefics3ImageProcessorPil.from_pretrained(MODEL)
    processor = transformers.Idefics3Processor(pictures, tokenizer, 64, chat_template=tokenizer.chat_template)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return lambda: model.generate(
        **processor(text=text, images=[Image.open(jpeg)], return_tensors="pt"), max_new_tokens=1
    )


def ours(source, jpeg):
    import ultra_infer as ui

    model = ui.load(source, threads=THREADS, options={"image_splitting": True})
    model.kept_sessions = 0  # Else the second call would find the picture in the cache.
    return partial(model.predict, [Path(jpeg), QUESTION], ui.GenerationConfig(max_new_tokens=1))


def main():
    with tempfile.TemporaryDirectory() as folder:
        jpeg, file = photo(folder), f"{folder}/tuned.yaml"
        crops(f"{folder}/crops", 8, 0)
        chosen = tuned(MODEL, f"{folder}/crops", file, "--option", "image_splitting=false", "--threads", THREADS)
        # Where the CPU lacks bf16, transformers is slower in it, and beating that would prove nothing.
        dtypes = ["float32"] + ["bfloat16"] * ("_bf16" in Path("/proc/cpuinfo").read_text())
        rivals = {f"transformers at {name}": partial(theirs, name, jpeg) for name in dtypes}
        times = race(rivals | {"ours": partial(ours, file, jpeg)}, rounds=3)
    for name in rivals:
        faster("SmolVLM first token, tuned", times, "ours", name, 2.5, chosen if "float32" in name else "")
