"""Triton's repository routes change a model without losing a request."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import support
from support.fragile import ask, fragile
from support.servers import deployment, eventually, serving

LOAD, UNLOAD = "/v2/repository/models/fragile/load", "/v2/repository/models/fragile/unload"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reloaded")


@pytest.fixture(scope="module")
def running(folder):
    with serving(fragile(folder), "--model-control", log=[]) as server:
        yield server


@pytest.fixture
def controlled(running, folder):
    """The server, with version 1 loaded."""
    fragile(folder)
    if ask(running, "a").json().get("version") != 1:
        assert running.http.post(LOAD).status_code == 200
    return running


def test_without_the_flag_the_routes_name_it(server):
    for path in ("index", "models/double/load", "models/double/unload"):
        reply = server.http.post(f"/v2/repository/{path}")
        assert reply.status_code == 403 and "--model-control" in reply.json()["error"]
    assert "model_repository" not in server.http.get("/v2").json()["extensions"]


def test_a_reload_under_load_loses_no_request(controlled, folder):
    stop = threading.Event()

    def client(number):
        versions = []
        while not stop.is_set():
            text = f"client {number}, request {len(versions)}"
            answer = ask(controlled, text).json()
            assert (answer["text"], answer["twice"]) == (text, 2 * len(text))
            assert controlled.http.get("/v2/health/ready").status_code == 200
            versions.append(answer["version"])
        return [*versions, ask(controlled, "last").json()["version"]]

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client, number) for number in range(3)]
        fragile(folder, options={"version": 2})
        status = controlled.http.post(LOAD).status_code
        stop.set()
    assert status == 200
    for versions in (client.result() for client in clients):
        assert versions == sorted(versions) and set(versions) == {1, 2}
    eventually(lambda: len(controlled.workers()) == 1)


def test_a_request_that_is_running_ends_on_the_old_model(controlled, folder):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ask, controlled, "wait")
        eventually(lambda: controlled.metric("requests_running"))
        fragile(folder, options={"version": 3})
        assert controlled.http.post(LOAD).status_code == 200
        assert ask(controlled, "new").json()["version"] == 3
        (folder / "go").touch()
        assert waiting.result().json()["version"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modle": 1}, "Did you mean 'model'"),
        ({"model": "absent.onnx"}, "does not exist"),
        ({"options": {"example": "crash"}}, "crashed"),
        ({"options": {"example": "raise"}}, "fails on its example"),
    ],
)
def test_a_failed_reload_leaves_the_old_model_serving(controlled, folder, settings, message):
    failures = controlled.metric("reloads_total", outcome="failed")
    fragile(folder, **settings)
    reply = controlled.http.post(LOAD)
    assert reply.status_code == 400 and message in reply.json()["error"] and "serves as before" in reply.text
    assert ask(controlled, "still").json()["version"] == 1
    assert controlled.metric("reloads_total", outcome="failed") == failures + 1
    eventually(lambda: len(controlled.workers()) == 1)


def test_an_unloaded_model_frees_its_worker_and_can_be_loaded_again(controlled):
    assert controlled.http.post(UNLOAD).status_code == 200
    assert ask(controlled, "a").json()["error"]["code"] == "model_unloaded"
    assert controlled.http.get("/v1/models").json()["data"] == []
    assert controlled.http.get("/v2/health/ready").status_code == 200
    assert controlled.http.post("/v2/repository/index", json={"ready": True}).json() == []
    eventually(lambda: not controlled.workers())

    assert controlled.http.post(LOAD).status_code == 200
    assert [entry["state"] for entry in controlled.http.post("/v2/repository/index").json()] == ["READY"]


def test_a_client_cannot_bring_a_model_of_its_own(controlled, folder):
    reply = controlled.http.post(LOAD, json={"parameters": {"config": "{}"}})
    assert reply.status_code == 400 and "server's own files" in reply.json()["error"]
    assert controlled.http.post(f"/v2/repository/models/{folder}/doubling.onnx/load").status_code == 404


def test_a_model_with_no_example_is_verified_on_the_last_request_before_the_switch(tmp_path):
    request = {"inputs": [{"name": "a", "datatype": "INT64", "shape": [1], "data": [2**45]}]}

    def reload_as(body):
        support.save(f"g (int64[n] a) => {body}", tmp_path / "m.onnx")
        return server.http.post("/v2/repository/models/m/load")

    config = deployment(tmp_path, "m", model="g (int64[n] a) => (int64[n] y) { y = Neg(a) }", backend="ort")
    with serving(config, "--model-control", log=[]) as server:
        assert server.http.post("/v2/models/m/infer", json=request).status_code == 200
        assert "inputs of the last request" in reload_as("(float[m] y) { y = ConstantOfShape(a) }").json()["error"]
        assert reload_as("(int64[n] y) { y = Abs(a) }").status_code == 200
        assert server.http.get("/v1/models/m").json()["verification"] is not None
        assert server.http.post("/v2/models/m/infer", json=request).json()["outputs"][0]["data"] == [2**45]
