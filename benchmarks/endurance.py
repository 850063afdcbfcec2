"""Ten minutes of mixed load, with a worker killed every 30 seconds and a model reloaded each minute."""

import contextlib
import itertools
import json
import random
import re
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import onnx
import onnx.parser
import psutil
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

import ultra_infer as ui
from harness import command, report
from inputs import crops
from serve import MINILM, RESNET, memory_of
from workers import DOUBLE

SECONDS, KILL_EVERY, RELOAD_EVERY = 600, 30, 60
PROMPTS = [f"Name a {thing}." for thing in ("river", "mountain", "colour", "fruit", "city", "bird", "metal", "planet")]
TEXTS = [f"Where is parcel {number} today?" for number in range(100, 164)]
TOKENS = 8


class RefusedError(Exception):
    """The server has replied with an error."""


@dataclass(frozen=True)
class Request:
    model: str
    start: float
    end: float
    outcome: str
    """One of right, wrong, refused and lost."""


class Clients:
    """Each method makes one request, and returns whether its answer is the one that the library gives for it."""

    def __init__(self, folder, deployments):
        self.pictures = [Path(path).read_bytes() for path in crops(f"{folder}/crops", 32, 0)]
        with ui.load(deployments["pictures"]) as task:
            self.scores = [result.scores[0] for result in task.batch_predict(self.pictures)]
        with ui.load(deployments["texts"]) as task:
            self.vectors = task.batch_predict(TEXTS)
        with ui.load(deployments["chat"]) as task:
            config = ui.GenerationConfig(temperature=0, max_new_tokens=TOKENS)
            self.answers = [task.predict(prompt, config).text for prompt in PROMPTS]

    def connect(self, url, grpc_address):
        self.http = httpx.Client(base_url=url, timeout=180, trust_env=False)
        self.grpc = tritonclient.grpc.InferenceServerClient(grpc_address)

    def post(self, path, **content):
        reply = self.http.post(path, **content)
        if reply.status_code != 200:
            raise RefusedError(reply.text)
        return reply

    def picture(self, draw):
        index = draw.randrange(len(self.pictures))
        answer = self.post("/v1/models/pictures/predict", files={"file": self.pictures[index]}).json()
        return abs(answer["scores"][0] - self.scores[index]) < 1e-4

    def text(self, draw):
        index = draw.randrange(len(TEXTS))
        answer = self.post("/v1/embeddings", json={"model": "texts", "input": TEXTS[index]}).json()
        return np.allclose(answer["data"][0]["embedding"], self.vectors[index], atol=1e-5)

    def chat(self, draw):
        index, is_streamed = draw.randrange(len(PROMPTS)), draw.random() < 0.5
        request = {"model": "chat", "messages": [{"role": "user", "content": PROMPTS[index]}], "temperature": 0}
        reply = self.post("/v1/chat/completions", json=request | {"max_tokens": TOKENS, "stream": is_streamed})
        if not is_streamed:
            return reply.json()["choices"][0]["message"]["content"] == self.answers[index]
        events = [json.loads(event) for event in re.findall(r"^data: (\{.*)$", reply.text, re.MULTILINE)]
        if "error" in events[-1]:
            raise RefusedError(events[-1])
        return "".join(event["choices"][0]["delta"].get("content", "") for event in events) == self.answers[index]

    def tensor(self, draw):
        x = np.random.default_rng(draw.getrandbits(60)).random(draw.choice([1, 1000, 250_000]), np.float32)
        tensor = tritonclient.grpc.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
        try:
            return np.array_equal(self.grpc.infer("tensors", [tensor], client_timeout=180).as_numpy("y"), x + x)
        except InferenceServerException as error:
            if error.status() != "StatusCode.INTERNAL":
                raise
            raise RefusedError(error) from None


def keep_asking(model, ask, seed, stop):
    draw, requests = random.Random(seed), []
    while not stop.wait(0.02):
        start = time.monotonic()
        try:
            outcome = "right" if ask(draw) else "wrong"
        except RefusedError:
            outcome = "refused"
        except (httpx.TransportError, InferenceServerException):
            outcome = "lost"
        requests.append(Request(model, start, time.monotonic(), outcome))
    return requests


def keep_killing(server, names, stop):
    """Returns each kill's model and time. During a reload it is the old worker that dies."""
    kills = []
    for name in itertools.cycle(names):
        if stop.wait(KILL_EVERY):
            break
        workers = [worker for worker in server.children() if worker.cmdline()[-1].endswith(f" {name}")]
        kills.append((name, time.monotonic()))
        min(workers, key=psutil.Process.create_time).kill()
    return kills


def keep_reloading(clients, names, stop):
    """Returns the status of each reload."""
    statuses, start = [], time.monotonic()
    for number, name in enumerate(itertools.cycle(names)):
        if stop.wait(start + (number + 0.75) * RELOAD_EVERY - time.monotonic()):
            break
        statuses.append(clients.http.post(f"/v2/repository/models/{name}/load").status_code)
    return statuses


def write_deployments(folder):
    onnx.save(onnx.parser.parse_model(DOUBLE), f"{folder}/double.onnx")
    settings = {
        "pictures": {"model": RESNET, "backend": "openvino"},
        "texts": {"model": MINILM, "backend": "openvino"},
        "chat": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "backend": "ort", "precision": "fp32"},
        "tensors": {"model": "double.onnx", "backend": "ort"},
    }
    for name, values in settings.items():
        Path(folder, f"{name}.yaml").write_text(json.dumps(values | {"threads": 1}))
    return {name: Path(folder, f"{name}.yaml") for name in settings}


def run(server, clients):
    """Returns the requests, the kills, the reloads, and each second's memory of the front end and of all processes."""
    asks = {"pictures": clients.picture, "texts": clients.text, "chat": clients.chat, "tensors": clients.tensor}
    stop, memory = threading.Event(), []
    with ThreadPoolExecutor(20) as pool:
        askers = [pool.submit(keep_asking, *pair, seed, stop) for seed, pair in enumerate([*asks.items()] * 4)]
        kills = pool.submit(keep_killing, server, list(asks), stop)
        reloads = pool.submit(keep_reloading, clients, list(asks), stop)
        end = time.monotonic() + SECONDS
        while time.monotonic() < end:
            time.sleep(1)
            with contextlib.suppress(psutil.NoSuchProcess):
                memory.append((server.memory_info().rss, memory_of(server)))
        stop.set()
    return [request for asker in askers for request in asker.result()], kills.result(), reloads.result(), memory


def main():
    with tempfile.TemporaryDirectory() as folder:
        deployments = write_deployments(folder)
        clients = Clients(folder, deployments)
        serve = command("serve", *deployments.values(), "--port", 0, "--grpc-port", 0, "--model-control")
        with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as process:
            try:
                said = "".join(itertools.takewhile(lambda line: line != "Ready\n", process.stderr))
                threading.Thread(target=process.stderr.read, daemon=True).start()
                clients.connect(re.search(r"http://\S+", said)[0], re.search(r"gRPC on (\S+)", said)[1])
                requests, kills, reloads, memory = run(psutil.Process(process.pid), clients)
            finally:
                process.terminate()
                process.wait()

    def met_a_kill(request):
        return any(name == request.model and request.start - 0.1 < when < request.end for name, when in kills)

    work = f"16 clients, {len(kills)} kills and {len(reloads)} reloads"
    outcomes = [request.outcome for request in requests]
    refused = [request for request in requests if request.outcome == "refused"]
    report(work, "wrong answers", [outcomes.count("wrong")], "<= 0", f"of {len(requests):,}")
    report(work, "requests with no reply", [outcomes.count("lost")], "<= 0")
    unexplained = sum(not met_a_kill(request) for request in refused)
    report(work, "errors outside a killed worker", [unexplained], "<= 0", f"of {len(refused)} errors")
    report(work, "failed reloads", [sum(status != 200 for status in reloads)], "<= 0")
    report(work, "seconds for a request that met a kill", [one.end - one.start for one in requests if met_a_kill(one)])
    fifth = len(memory) // 5
    for column, whose in enumerate(["the front end", "all processes"]):
        early, late = (median(row[column] for row in part) for part in (memory[fifth : 2 * fifth], memory[-fifth:]))
        detail = f"{late / 1e6:,.0f} and {early / 1e6:,.0f} MB"
        report(work, f"memory of {whose}, minutes 9 and 10 over 3 and 4", [late / early], "<= 1.05", detail)
