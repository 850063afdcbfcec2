"""SmolLM2-1.7B drafted by SmolLM2-135M, beside the peers' plain decode and their own drafting."""

import json
import urllib.request
from contextlib import ExitStack
from functools import partial
from statistics import harmonic_mean, median

from chats import llama_server
from generate import OURS, THEIRS, Converted, checkpoint_of, model_id
from generators import TOKENS_OF_A_PEERS_DRAFT
from harness import in_turns, ratios, report

LARGE, SMALL = "1.7B", "135M"
NEW_TOKENS = 80
ROUNDS = 3
PROMPTS = {
    "prose": ["Explain how rain forms.", "Write a short story about a lighthouse keeper."],
    "code": [
        "Write a Python function that merges two sorted lists.",
        "Write a Python class for a stack, with push, pop and peek.",
    ],
}
TARGETS = {"prose": ">= 1.5", "code": ">= 2.3"}
OPENVINO, LLAMA = THEIRS[1:]


def tokens_of(question):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id(LARGE))
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]


def decode_in_process(side, prompt):
    return side("generate", prompt, NEW_TOKENS)["decode"]


def decode_on_llama_server(port, prompt):
    """llama.cpp's Python package cannot draft with a model, and its server can."""
    body = {"prompt": prompt, "n_predict": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "cache_prompt": False}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        timings = json.load(response)["timings"]
    if not timings.get("draft_n"):
        raise SystemExit("llama-server has drafted nothing")
    return timings["predicted_per_second"]


def start_plain(stack, large):
    return {name: partial(decode_in_process, stack.enter_context(large[name].running())) for name in THEIRS}


def start_drafting(stack, large):
    small = {name: Converted(stack, name, SMALL) for name in (OPENVINO, LLAMA)}
    drafts = {OURS[0]: checkpoint_of(SMALL), OPENVINO: small[OPENVINO].folder}
    sides = {
        f"{name} drafting": partial(decode_in_process, stack.enter_context(large[name].running(draft=draft)))
        for name, draft in drafts.items()
    }
    flags = ["--model-draft", f"{small[LLAMA].folder}/model.gguf", "--spec-type", "draft-simple"]
    flags += ["--spec-draft-n-max", TOKENS_OF_A_PEERS_DRAFT]
    server = llama_server(large[LLAMA].folder, slots=1, more_flags=flags)
    return sides | {f"{LLAMA} drafting": partial(decode_on_llama_server, stack.enter_context(server))}


def main():
    with ExitStack() as stack:
        large = {name: Converted(stack, name, LARGE) for name in (OURS[0], *THEIRS)}
        sides = start_plain(stack, large) | start_drafting(stack, large)
        for kind, questions in PROMPTS.items():
            prompts = [tokens_of(question) for question in questions]

            def rate(name, turn, prompts=prompts):
                return harmonic_mean([sides[name](prompt) for prompt in prompts])

            rates = in_turns(sides, ROUNDS, rate)
            ours = rates[f"{OURS[0]} drafting"]
            groups = {
                "plain": (THEIRS, TARGETS[kind]),
                "drafting": ([f"{OPENVINO} drafting", f"{LLAMA} drafting"], ""),
            }
            for group, (names, target) in groups.items():
                fastest = max((rates[name] for name in names), key=median)
                peers = ", ".join(f"{name} {median(rates[name]):.1f}" for name in names)
                detail = f"ours {median(ours):.1f}, {peers} tokens/s"
                work = f"SmolLM2-{LARGE} drafted by {SMALL}, {kind}"
                report(work, f"speed over the fastest {group} peer", ratios(ours, fastest), target, detail)
