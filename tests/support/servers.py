"""Real server processes, on the loopback address."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass

import httpx
import psutil
import yaml

import support

LOOK_UP = "g (int64[n] index) => (float[n] value) <float[3] table = {10, 20, 30}> { value = Gather(table, index) }"


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    http: httpx.Client
    grpc_address: str | None

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"ultra_infer_{name}" and labels.items() <= s.labels.items())


def deployment(folder, name, **settings):
    """A YAML file. A `model` that is a graph as text is saved beside it."""
    if "=>" in str(settings["model"]):
        settings["model"] = support.save(settings["model"], folder / f"{name}.onnx")
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(settings, default=str))))
    return path


def start(*arguments, env=None, **more):
    command = [sys.executable, "-m", "ultra_infer", *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | (env or {}), text=True, **more)


@contextlib.contextmanager
def serving(*arguments, env=None, log=None, verbose=False):
    """A server. Its log must have no traceback, unless the list `log` is given to receive it."""
    command = ["--verbose", "serve"] if verbose else ["serve"]
    with start(*command, *arguments, "--port", 0, env=env, stderr=subprocess.PIPE) as process:
        try:
            said = ""
            while not said.endswith("Ready\n"):
                said += (line := process.stderr.readline())
                assert line, said
            url = re.search(r"http://127.0.0.1:\d+", said)[0]
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
                grpc_line = re.search(r"gRPC on (\S+)", said)
                yield Server(process, url, http, grpc_line and grpc_line[1])
        finally:
            process.terminate()
            said = process.communicate(timeout=120)[1]
        assert process.returncode == 0, said
        if log is None:
            assert "Traceback" not in said, said
        else:
            log.append(said)


def eventually(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end
        time.sleep(0.01)
    return value


def has_ended(process):
    """A process whose parent has died may stay a zombie in a container."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
