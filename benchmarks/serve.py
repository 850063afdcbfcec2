"""The server under load. Its clients run on the same cores."""

import contextlib
import http.client
import itertools
import json
import os
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil

from harness import THREADS, command, in_turns, ratios, report
from inputs import crops

RESNET, MINILM = "microsoft/resnet-50", "Xenova/all-MiniLM-L6-v2"
CLIENTS, PREDICT = 32, "/v1/models/m/predict"


@contextlib.contextmanager
def serving(folder, checkout=None, **settings):
    """Yields the server's process and its port. `checkout` is a folder with other code to run."""
    (file := Path(folder, "m.yaml")).write_text(json.dumps({"backend": "openvino", "threads": THREADS} | settings))
    place = {"cwd": checkout, "env": os.environ | {"PYTHONPATH": f"{checkout}/backends"}} if checkout else {}
    with subprocess.Popen(command("serve", file, "--port", 0), stderr=subprocess.PIPE, text=True, **place) as process:
        try:
            said = "".join(itertools.takewhile(lambda line: line != "Ready\n", process.stderr))
            yield psutil.Process(process.pid), int(re.search(r"127.0.0.1:(\d+)", said)[1])
        finally:
            process.terminate()


def memory_of(server):
    """The resident bytes of the front end and its workers."""
    return sum(process.memory_info().rss for process in (server, *server.children()))


def load(port, path, bodies, seconds, clients=CLIENTS):
    """Returns the requests a second, and each one's body's index, status, answer and seconds."""
    kind = {"Content-Type": "image/jpeg" if path == PREDICT else "application/json"}

    def client(first):
        seen = []
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            for index in (n % len(bodies) for n in itertools.count(first)):
                if (sent := time.perf_counter()) > start + seconds:
                    break
                connection.request("POST", path, bodies[index], kind)
                reply = connection.getresponse()
                seen.append((index, reply.status, reply.read(), time.perf_counter() - sent))
                time.sleep(0.05 * (reply.status != 200))
        return seen

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = [reply for seen in pool.map(client, range(clients)) for reply in seen]
    return len(replies) / (time.perf_counter() - start), replies


def compare(work, measure, rivals, target):
    first, second = in_turns(rivals, 7, lambda rival, turn: rival()).values()
    report(work, measure, ratios(first, second), target, f"{median(first):.0f} and {median(second):.0f} a second")


def pictures(folder):
    import ultra_infer as ui

    bodies = [Path(path).read_bytes() for path in crops(f"{folder}/crops", 64, 0)]
    with ui.load(RESNET, backend="openvino", threads=THREADS) as task, serving(folder, model=RESNET) as (server, port):
        expected = [one.scores[0] for one in task.batch_predict(bodies)]

        def wrong(replies):
            return sum(s != 200 or abs(json.loads(a)["scores"][0] - expected[i]) > 1e-4 for i, s, a, _ in replies)

        def in_process():
            start = time.perf_counter()
            return len(task.batch_predict(bodies)) / (time.perf_counter() - start)

        compare(
            "ResNet-50", "HTTP over `batch_predict`", [lambda: load(port, PREDICT, bodies, 2)[0], in_process], ">= 0.85"
        )
        before, replies = memory_of(server), load(port, PREDICT, bodies, 60)[1]
        after, work = memory_of(server), f"{CLIENTS} clients for a minute"
    report(work, "wrong or lost answers", [wrong(replies)], "<= 0", f"of {len(replies):,}")
    report(
        work, "memory after over before", [after / before], "<= 1.05", f"{after / 1e6:.0f} and {before / 1e6:.0f} MB"
    )
    with serving(folder, model=RESNET, serve={"max_queue": 8}) as (_, port):
        replies, later = load(port, PREDICT, bodies, 8, 64)[1], load(port, PREDICT, bodies, 2, 4)[1]
    refused, work = [s * 1e3 for _, status, _, s in replies if status in (429, 503)], "64 clients on a queue of 8"
    report(work, "ms to a refusal", refused, "", f"{len(refused):,} refusals")
    accepted = [reply for reply in replies if reply[1] not in (429, 503)]
    report(
        work, "wrong answers, and failures afterwards", [wrong(accepted + later)], "<= 0", f"of {len(accepted + later)}"
    )


def embeddings(folder):
    bodies = [json.dumps({"model": "m", "input": f"Where is parcel {number} today?"}) for number in range(100, 164)]
    with serving(folder, model=MINILM) as (_, batched), serving(folder, model=MINILM, batch_size=1) as (_, single):
        rivals = [lambda port=port: load(port, "/v1/embeddings", bodies, 2)[0] for port in (batched, single)]
        compare("Short embedding requests", "batched over one by one", rivals, ">= 1.8")


def main():
    with tempfile.TemporaryDirectory() as folder:
        pictures(folder)
        embeddings(folder)
