"""Eight clients in chats that share a long system prompt, on our server and on llama.cpp's."""

import contextlib
import http.client
import itertools
import json
import random
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

from generate import HERE, PEERS, model_id
from harness import THREADS, in_turns, ratios, report
from serve import serving

MODEL = model_id("135M")
LLAMA_SERVER = HERE.parent / ".venv-peers" / "llama-server"
PEER = "llama.cpp"
CLIENTS = 8
TURNS = 4
ANSWER_TOKENS = 64
SYSTEM_TOKENS = 1000
ROUNDS = 3
END_OF_TURN = 2

GOODS = ("lamps", "chairs", "kettles", "maps", "boots", "clocks", "ropes", "tents", "mirrors", "pencils", "drums")
TOWNS = ("Oslo", "Lima", "Cairo", "Perth", "Quito", "Hanoi", "Porto", "Turin")


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    first_token_seconds: float
    longest_gap_seconds: float


@dataclass(frozen=True)
class Load:
    """The figures of one run of all the chats."""

    tokens_per_second: float
    first_turn_seconds: float
    later_turn_seconds: float
    longest_gap_seconds: float


def write_gguf(folder):
    from huggingface_hub import snapshot_download

    checkpoint = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    subprocess.run([PEERS, HERE / "converters.py", "llama_cpp Q8_0", checkpoint, folder], check=True)


@contextlib.contextmanager
def llama_server(folder, slots=CLIENTS, more_flags=()):
    """Yield the port of llama.cpp's server, which has a slot for each client."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--model", f"{folder}/model.gguf", "--host", "127.0.0.1", "--port", port, "--threads", THREADS]
    flags += ["--parallel", slots, "--ctx-size", slots * 2048, "--offline", "--log-disable", *more_flags]
    with subprocess.Popen([LLAMA_SERVER, *map(str, flags)]) as process:
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    raise SystemExit("llama-server has ended")
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def is_healthy(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


def system_message(tokenize, seed):
    """Return a system prompt of `SYSTEM_TOKENS`, whose start no earlier one had."""
    choices = random.Random(seed)
    text = f"{choices.randrange(10**6)} is the number of our shop, for which you answer questions."
    while len(tokenize(text)) < SYSTEM_TOKENS:
        text += f" {choices.choice(TOWNS)} sells {choices.choice(GOODS)}."
    return {"role": "system", "content": text}


def question(seed):
    choices = random.Random(seed)
    text = f"{choices.choice(TOWNS)} is where I live, at number {choices.randrange(999)}. "
    return {"role": "user", "content": text + f"Please tell me at length why I should buy {choices.choice(GOODS)}."}


def ask(port, messages):
    """Stream an answer of `ANSWER_TOKENS`. The token that would end it early is forbidden."""
    request = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": ANSWER_TOKENS}
    request |= {"logit_bias": {END_OF_TURN: -100}, "stream": True, "stream_options": {"include_usage": True}}
    pieces = []
    arrivals = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", json.dumps(request), {"Content-Type": "application/json"})
        for line in connection.getresponse():
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            if chunk["choices"] and chunk["choices"][0]["delta"].get("content"):
                pieces.append(chunk["choices"][0]["delta"]["content"])
                arrivals.append(time.perf_counter())
    longest_gap = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
    return Answer("".join(pieces), chunk["usage"]["completion_tokens"], arrivals[0] - start, longest_gap)


def chat(port, system, name, turns=TURNS):
    messages = [system]
    answers = []
    for turn in range(turns):
        messages.append(question(f"{name} {turn}"))
        answers.append(ask(port, messages))
        messages.append({"role": "assistant", "content": answers[-1].text})
    return answers


def load(port, system, name):
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        chats = list(pool.map(lambda client: chat(port, system, f"{name} {client}"), range(CLIENTS)))
    answers = list(itertools.chain(*chats))
    return Load(
        tokens_per_second=sum(answer.tokens for answer in answers) / (time.perf_counter() - start),
        first_turn_seconds=median(first.first_token_seconds for first, *_ in chats),
        later_turn_seconds=median(answer.first_token_seconds for _, *later in chats for answer in later),
        longest_gap_seconds=max(answer.longest_gap_seconds for answer in answers),
    )


def compare(loads, field, measure, target=""):
    ours, theirs = ([getattr(one, field) for one in loads[side]] for side in ("ours", PEER))
    unit = "tokens/s" if field == "tokens_per_second" else "s"
    detail = f"{median(ours):.3g} and {median(theirs):.3g} {unit}"
    report(f"8 chats, beside {PEER}", f"{measure}, ours over theirs", ratios(ours, theirs), target, detail)


def main():
    import ultra_infer as ui

    tokenize = ui.load(MODEL).tokenize
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        write_gguf(folder)
        _, our_port = servers.enter_context(serving(folder, model=MODEL, backend="ort"))
        ports = {"ours": our_port, PEER: servers.enter_context(llama_server(folder))}
        loads = in_turns(ports, ROUNDS, lambda side, turn: load(ports[side], system_message(tokenize, turn), turn))
        lone_chats = [chat(our_port, system_message(tokenize, f"alone {n}"), n, turns=2) for n in range(7)]

    compare(loads, "tokens_per_second", "throughput", ">= 1.3")
    compare(loads, "first_turn_seconds", "first token of a first turn")
    compare(loads, "later_turn_seconds", "first token of a later turn")
    compare(loads, "longest_gap_seconds", "longest gap between tokens")

    uncached, later = ([answers[turn].first_token_seconds for answers in lone_chats] for turn in (0, 1))
    detail = f"{median(later):.3g} and {median(uncached):.3g} s"
    report("One chat", "first token of a later turn, over an uncached one", ratios(later, uncached), "<= 0.2", detail)
