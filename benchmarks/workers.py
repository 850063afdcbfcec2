"""What worker processes cost: the server beside the last commit whose models ran in its own process."""

import http.client
import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import onnx.parser

from harness import in_turns, onnx_file, ratios, report
from inputs import crops
from serve import MINILM, PREDICT, RESNET, serving

IN_ONE_PROCESS = "38ba6d8"
ROOT = Path(__file__).parents[1]
INFER = "/v2/models/m/infer"
ROUNDS, SECONDS = 9, 2
DOUBLE = '<ir_version: 8, opset_import: ["": 17]> g (float[n] x) => (float[n] y) { y = Add(x, x) }'


def rate(port, path, bodies, headers, clients):
    """Returns the requests a second. The replies are read and dropped."""

    def client(first):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        count = 0
        while time.perf_counter() < start + SECONDS:
            connection.request("POST", path, bodies[(first + count) % len(bodies)], headers)
            reply = connection.getresponse()
            assert reply.status == 200, reply.read()
            while reply.read(2**20):
                pass
            count += 1
        connection.close()
        return count

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(client, range(clients))) / (time.perf_counter() - start)


def compare(folder, work, settings, path, bodies, headers=None, clients=32, target=">= 0.9"):
    checkout = Path(folder, "checkout")
    with serving(folder, **settings) as (_, ours), serving(folder, checkout, **settings) as (_, theirs):

        def measure(port, turn):
            return rate(port, path, bodies, headers or {}, clients)

        in_turns([ours, theirs], 1, measure)
        first, second = in_turns([ours, theirs], ROUNDS, measure).values()
    detail = f"{median(first):,.1f} and {median(second):,.1f} a second"
    report(
        f"{work}, {clients} client{'s' * (clients > 1)}",
        "workers over one process",
        ratios(first, second),
        target,
        detail,
    )


def binary_request(name, shape):
    """Returns a body with one tensor, and its headers."""
    array = np.random.default_rng(0).random(shape, np.float32)
    tensor = {"name": name, "datatype": "FP32", "shape": shape, "parameters": {"binary_data_size": array.nbytes}}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return [text + array.tobytes()], {"Inference-Header-Content-Length": str(len(text))}


def main():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, f"{folder}/checkout"], check=True)
        subprocess.run(["git", "-C", f"{folder}/checkout", "checkout", "--quiet", IN_ONE_PROCESS], check=True)
        onnx.save(onnx.parser.parse_model(DOUBLE), f"{folder}/double.onnx")
        double = {"model": f"{folder}/double.onnx", "backend": "ort"}

        compare(folder, "One Add on 16 MB, in and out", double, INFER, *binary_request("x", [2**22]), clients=4)
        compare(folder, "One Add on 16 MB, in and out", double, INFER, *binary_request("x", [2**22]), clients=1)
        compare(folder, "One Add on 4 bytes", double, INFER, *binary_request("x", [1]))

        pictures = [Path(path).read_bytes() for path in crops(f"{folder}/crops", 64, 0)]
        compare(folder, "ResNet-50 on JPEG files", {"model": RESNET}, PREDICT, pictures)
        bare = {"model": onnx_file(RESNET), "task": "tensor"}
        tensor = binary_request("pixel_values", [8, 3, 224, 224])
        compare(folder, "ResNet-50 on tensors of 4.8 MB", bare, INFER, *tensor, clients=4)

        texts = [json.dumps({"model": "m", "input": f"Where is parcel {number} today?"}) for number in range(100, 164)]
        compare(folder, "Short embedding requests", {"model": MINILM}, "/v1/embeddings", texts)
        chat = {"model": "m", "messages": [{"role": "user", "content": "Tell a story."}], "stream": True}
        chats = [json.dumps(chat | {"max_tokens": 32, "ignore_eos": True, "temperature": 0})]
        settings = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "backend": "ort"}
        compare(folder, "SmolLM2-135M, streams of 32 tokens", settings, "/v1/chat/completions", chats, clients=4)
