"""A worker that crashes or hangs costs only the request that caused it."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest

import support
from support.decoders import tiny_llama
from support.fragile import ask, fragile
from support.servers import deployment, eventually, has_ended, serving, start

DIVIDE = "g (int64[n] a, int64[n] b) => (int64[n] y) { y = Div(a, b) }"
FILL = "g (int64[1] a) => (float[n] y) { y = ConstantOfShape(a) }"
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, "temperature": 0}


def infer(server, name, **values):
    inputs = [{"name": key, "datatype": "INT64", "shape": [1], "data": [value]} for key, value in values.items()]
    return server.http.post(f"/v2/models/{name}/infer", json={"inputs": inputs})


def error_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


def test_an_engines_crash_fails_one_request_of_its_batch_and_no_other_model(tmp_path):
    settings = {"backend": "ort", "defects": "ignore", "verify": "off"}
    divide = deployment(tmp_path, "divide", model=DIVIDE, batch_size=4, serve={"max_wait_ms": 2000}, **settings)
    log = []
    with serving(divide, deployment(tmp_path, "fill", model=FILL, **settings), log=log) as server:
        before = {worker.pid for worker in server.workers()}
        with ThreadPoolExecutor(4) as pool:
            bad, *good = pool.map(lambda a: infer(server, "divide", a=a, b=-1), [-(2**63), 1, 2, 3])
        assert [reply.json()["outputs"][0]["data"] for reply in good] == [[-1], [-2], [-3]]
        assert bad.status_code == 500 and "crashed (Floating point exception)" in bad.json()["error"]
        assert server.metric("batch_size_count", model="divide") == 1

        eventually(lambda: server.http.get("/v2/health/ready").status_code == 200)
        assert len(before & {worker.pid for worker in server.workers()}) == 1
        assert server.metric("worker_restarts_total", model="divide", cause="crash") == 2
        assert server.metric("worker_restarts_total", model="fill") == 0

        assert infer(server, "divide", a=1, b=0).status_code == 400, "this is the client's mistake"
        assert infer(server, "fill", a=2**45).status_code == 500, "and this is the engine's own failure"
    assert f"[{bad.headers['x-request-id']}] the worker process of divide crashed" in log[0]


def test_a_hang_ends_at_the_timeout_and_spares_what_ran_beside_it(tmp_path):
    config = fragile(tmp_path, batch_size=1, serve={"timeout_s": 2, "concurrency": 2})
    with serving(config, log=[]) as server, ThreadPoolExecutor(2) as pool:
        hanging = pool.submit(ask, server, "hang")
        eventually((tmp_path / "hanging").exists)
        large = "x" * 3_000_000  # This does not fit in the pipe to a worker that has stopped reading.
        innocent = pool.submit(ask, server, large)
        assert error_of(hanging.result()) == (500, "worker_timed_out")
        assert innocent.result().json()["twice"] == 2 * len(large)
        assert server.metric("worker_restarts_total", cause="timeout") >= 1

        reply = ask(server, "memory")
        assert reply.status_code == 500 and "MemoryError" in reply.json()["error"]["message"]
        assert ask(server, "fine").status_code == 200


def test_readiness_and_metrics_tell_the_truth_until_a_restart_succeeds(tmp_path):
    other = deployment(tmp_path, "other", model=FILL)
    with serving(fragile(tmp_path), other, "--model-control", log=[]) as server:
        assert server.metric("model_ready") == 2 and server.metric("worker_memory_bytes", model="fragile") > 10**7
        (tmp_path / "broken").touch()
        assert error_of(ask(server, "crash")) == (500, "worker_crashed")
        assert error_of(ask(server, "fine")) == (503, "model_restarting")

        probes = ["health/live", "health/ready", "models/fragile/ready", "models/other/ready"]
        assert [server.http.get(f"/v2/{probe}").status_code for probe in probes] == [200, 503, 503, 200]
        assert server.metric("model_ready", model="fragile") == 0
        entry, _ = server.http.post("/v2/repository/index").json()
        assert entry["state"] == "UNAVAILABLE" and "the folder says so" in entry["reason"]
        assert infer(server, "other", a=1).status_code == 200

        (tmp_path / "broken").unlink()
        eventually(lambda: server.metric("model_ready") == 2)
        assert ask(server, "fine").json()["twice"] == 8


def test_a_killed_worker_ends_a_stream_with_an_error_and_other_chats_run_again(tmp_path):
    model = tiny_llama(tmp_path, max_position_embeddings=2**17)
    config = deployment(tmp_path, "tiny", model=model, batch_size=2)
    with serving(config, log=[]) as server, ThreadPoolExecutor(1) as pool:
        (worker,) = server.workers()
        with server.http.stream("POST", "/v1/chat/completions", json=CHAT | {"stream": True}) as stream:
            lines = stream.iter_lines()
            next(lines)
            worker.suspend()
            whole = pool.submit(server.http.post, "/v1/chat/completions", json=CHAT | {"max_tokens": 5})
            eventually(lambda: server.metric("requests_running") == 2)
            worker.kill()
            assert "worker_crashed" in [line for line in lines if line][-1]
        assert whole.result().json()["usage"]["completion_tokens"] == 5


def test_a_generation_that_moves_on_outlasts_the_timeout(tmp_path):
    model = tiny_llama(tmp_path, max_position_embeddings=2**17)
    with serving(deployment(tmp_path, "tiny", model=model, serve={"timeout_s": 2})) as server:
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/chat/completions", json=CHAT, timeout=5)
        eventually(lambda: server.metric("requests_running") == 0)
        assert server.metric("worker_restarts_total") == 0
        assert server.metric("tokens_total", kind="generated") > 0


@pytest.mark.parametrize("state", ["idle", "hanging"])
def test_no_worker_outlives_a_server_that_is_killed(tmp_path, state):
    with pytest.raises(AssertionError), serving(fragile(tmp_path)) as server, ThreadPoolExecutor(1) as pool:
        workers = server.workers()
        if state == "hanging":
            pool.submit(ask, server, "hang")
            eventually((tmp_path / "hanging").exists)
        server.process.kill()
    assert server.process.returncode == -signal.SIGKILL and len(workers) == 1
    eventually(lambda: has_ended(workers[0]), seconds=20)


def test_sigterm_to_every_process_still_lets_requests_finish(tmp_path):
    with serving(fragile(tmp_path)) as server, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ask, server, "wait")
        eventually(lambda: server.metric("requests_running"))
        (worker,) = server.workers()
        worker.terminate()
        server.process.terminate()
        (tmp_path / "go").touch()
        assert waiting.result().json()["text"] == "wait"
        server.process.wait()
    assert has_ended(worker)


def test_a_crash_while_loading_is_reported_without_a_traceback(tmp_path):
    done = support.cli("serve", fragile(tmp_path, options={"example": "crash"}), "--port", 0)
    assert done.returncode == 2 and "crashed (Segmentation fault) while it loaded" in done.stderr
    assert "Traceback" not in done.stderr


def test_sigterm_ends_a_load_that_hangs(tmp_path):
    with start("serve", fragile(tmp_path, options={"example": "hang"}), "--port", 0) as process:
        eventually((tmp_path / "hanging").exists)
        (worker,) = psutil.Process(process.pid).children()
        process.terminate()
        assert process.wait(60) == 0
    assert has_ended(worker)


def test_large_tensors_come_back_whole(tmp_path):
    x = np.random.default_rng(0).random((1_500_001, 2), np.float32)
    head = {"name": "x", "datatype": "FP32", "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
    text = json.dumps({"inputs": [head], "parameters": {"binary_data_output": True}}).encode()
    with serving(deployment(tmp_path, "double", model=support.DOUBLE)) as server:
        headers = {"Inference-Header-Content-Length": str(len(text))}
        reply = server.http.post("/v2/models/double/infer", content=text + x.tobytes(), headers=headers)
    assert reply.content[int(reply.headers["Inference-Header-Content-Length"]) :] == (x + x).tobytes()
